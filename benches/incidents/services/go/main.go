// Command gateway is a storefront API that also serves net/http/pprof.
package main

import (
	"crypto/sha256"
	"encoding/json"
	"log"
	"net/http"
	_ "net/http/pprof"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"example.com/gateway/accounts"
	"example.com/gateway/catalog"
	"example.com/gateway/settings"
)

var requestCount, latencyMicros atomic.Int64

func addRoute(prefix string, endpoint func(*http.Request) (any, error)) {
	http.HandleFunc(prefix, func(writer http.ResponseWriter, request *http.Request) {
		start := time.Now()
		if result, err := endpoint(request); err != nil {
			http.Error(writer, err.Error(), http.StatusBadGateway)
		} else {
			body, _ := json.Marshal(result)
			writer.Header().Set("Content-Length", strconv.Itoa(len(body)))
			writer.Write(body)
		}
		requestCount.Add(1)
		latencyMicros.Add(time.Since(start).Microseconds())
	})
}

func parseID(request *http.Request) int {
	id, _ := strconv.Atoi(strings.Split(request.URL.Path, "/")[2])
	return id
}

func runPeriodically(interval time.Duration, task func()) {
	for range time.Tick(interval) {
		task()
	}
}

func signReceipts(receipts <-chan int, signatures chan<- [32]byte) {
	for cartID := range receipts {
		signatures <- sha256.Sum256([]byte(strings.Repeat(strconv.Itoa(cartID), 10000)))
	}
}

func main() {
	products, book := catalog.NewService(), accounts.NewBook()
	receipts, signatures := make(chan int), make(chan [32]byte)
	for worker := 0; worker < 16; worker++ {
		go signReceipts(receipts, signatures)
	}
	go runPeriodically(400*time.Millisecond, book.Reconcile)
	go runPeriodically(time.Second, products.RebalanceShards)

	addRoute("/products/", func(request *http.Request) (any, error) { return products.View(parseID(request)) })
	addRoute("/search", func(request *http.Request) (any, error) { return products.Search(request.FormValue("q")), nil })
	addRoute("/accounts/", func(request *http.Request) (any, error) { return book.Transfer(parseID(request), 5), nil })
	addRoute("/carts/", func(request *http.Request) (any, error) {
		receipts <- parseID(request)
		return <-signatures, nil
	})
	addRoute("/admin/settings", func(request *http.Request) (any, error) {
		settings.Replace(request.URL.Query())
		runtime.SetMutexProfileFraction(settings.Int("mutex_profile_fraction", 0))
		return struct{}{}, nil
	})
	addRoute("/admin/collect", func(*http.Request) (any, error) {
		var memory runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&memory)
		return memory.HeapAlloc, nil
	})
	addRoute("/admin/metrics", func(*http.Request) (any, error) {
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		return map[string]int64{
			"requests":        requestCount.Load(),
			"latency_ms":      latencyMicros.Load() / 1000,
			"allocated_bytes": int64(memory.TotalAlloc),
		}, nil
	})
	log.Fatal(http.ListenAndServe("127.0.0.1:"+settings.String("port"), nil))
}
