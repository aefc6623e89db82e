// Fixed work for cost.py: each line of input is a number of orders, each a request over loopback.
package main

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	_ "net/http/pprof"
)

type line struct {
	Item  string
	Count int
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	http.HandleFunc("/order", func(reply http.ResponseWriter, _ *http.Request) {
		lines := make([]line, 50)
		for i := range lines {
			lines[i] = line{fmt.Sprint("item ", i), i % 7}
		}
		reply.Write(must(json.Marshal(lines)))
	})
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go http.Serve(listener, nil)
	fmt.Println("ready", listener.Addr().(*net.TCPAddr).Port)
	for orders := 0; ; fmt.Println("done") {
		if _, err := fmt.Scanln(&orders); err != nil {
			return
		}
		for ; orders > 0; orders-- {
			var lines []line
			reply := must(http.Get("http://" + listener.Addr().String() + "/order"))
			must(0, json.NewDecoder(reply.Body).Decode(&lines))
			reply.Body.Close()
		}
	}
}
