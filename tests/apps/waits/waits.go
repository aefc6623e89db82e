// Has a goroutine in each kind of wait, and serves its profiles on the last of its ports. It prints
// the ports of two other servers, and ends when its input closes.
package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	_ "net/http/pprof"
	"os"
	"runtime"
	"strconv"
	"sync"
	"time"
)

var retained [][]byte

func lockMutex(mutex *sync.Mutex)        { mutex.Lock() }
func waitForGroup(group *sync.WaitGroup) { group.Wait() }
func waitForJob(jobs chan int)           { <-jobs }
func sleepForever()                      { time.Sleep(time.Hour) }
func callServer(address net.Addr)        { http.Get("http://" + address.String()) }

func updateLedger(mutex *sync.Mutex) {
	for {
		mutex.Lock()
		time.Sleep(20 * time.Millisecond)
		retained = append(retained[:len(retained)%64], make([]byte, 1<<20))
		mutex.Unlock()
	}
}

func listen(handler http.Handler) net.Addr {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	go http.Serve(listener, handler)
	return listener.Addr()
}

func main() {
	runtime.SetMutexProfileFraction(1)
	runtime.SetBlockProfileRate(1)
	var mutex, ledger sync.Mutex
	var group sync.WaitGroup
	mutex.Lock()
	group.Add(1)
	go lockMutex(&mutex)
	go waitForGroup(&group)
	go sleepForever()
	go updateLedger(&ledger)
	go updateLedger(&ledger)
	extraCount, _ := strconv.Atoi(os.Getenv("EXTRA_GOROUTINES"))
	for index := 0; index <= extraCount; index++ {
		go waitForJob(make(chan int))
	}
	// Like a proxy, this port answers with the data of another process.
	listen(http.HandlerFunc(func(writer http.ResponseWriter, _ *http.Request) { fmt.Fprint(writer, "backend") }))
	silentServer := listen(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { select {} }))
	slowServer := listen(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { time.Sleep(200 * time.Millisecond) }))
	go callServer(silentServer)
	go func() {
		for {
			callServer(slowServer)
			time.Sleep(50 * time.Millisecond)
		}
	}()
	listen(nil)
	fmt.Println("ready", silentServer.(*net.TCPAddr).Port, slowServer.(*net.TCPAddr).Port)
	io.Copy(io.Discard, os.Stdin)
}
