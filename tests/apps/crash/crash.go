// Crashes in the way that the first argument names, once the file `trigger` exists.
package main

import (
	"fmt"
	"os"
	"sync"
	"time"
)

type Billing struct{ lock sync.Mutex }

//go:noinline
func (billing *Billing) PostInvoice(mode string) {
	if mode == "mutex" {
		billing.lock.Unlock()
	}
	panic("the invoice is closed")
}

func main() {
	fmt.Println("ready")
	for _, err := os.Stat("trigger"); err != nil; _, err = os.Stat("trigger") {
		time.Sleep(10 * time.Millisecond)
	}
	fmt.Fprintln(os.Stderr, "log line with hunter2")
	go new(Billing).PostInvoice(os.Args[1])
	time.Sleep(time.Hour)
}
