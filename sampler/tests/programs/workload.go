// Splits its CPU time 70 to 30 between two functions, and measures both. The protocol is that of
// workloads.c.
package main

import (
	"crypto/sha512"
	"fmt"
	"io"
	"os"
	"runtime"
	"strconv"
	"syscall"
	"time"
	"unsafe"
)

var sink uint64

// It has no stack frame, so frame pointers alone would skip its caller.
//
//go:noinline
func compute(state uint64) uint64 {
	for i := 0; i < 50000; i++ {
		state = state*6364136223846793005 + state>>7
	}
	return state
}

//go:noinline
func firstFunction() { sink = compute(sink) + 1 }

//go:noinline
func secondFunction() { sink = compute(sink) + 2 }

var input [1 << 16]byte

// The assembly of SHA-512 keeps data in the frame pointer.
//
//go:noinline
func hashInput() { sink += uint64(sha512.Sum512(input[:])[0]) }

func readThreadTime() time.Duration {
	const threadClock = 3
	var now syscall.Timespec
	syscall.RawSyscall(syscall.SYS_CLOCK_GETTIME, threadClock, uintptr(unsafe.Pointer(&now)), 0)
	return time.Duration(now.Nano())
}

func runMeasured(name string, step func(), duration time.Duration) {
	start := readThreadTime()
	for readThreadTime()-start < duration {
		step()
	}
	fmt.Println(name, int64(readThreadTime()-start))
}

func main() {
	runtime.LockOSThread()
	milliseconds, _ := strconv.Atoi(os.Args[2])
	budget := time.Duration(milliseconds) * time.Millisecond
	fmt.Println("ready")
	fmt.Scanln()
	if os.Args[1] == "sha512" {
		runMeasured("main.hashInput", hashInput, budget*7/10)
	} else {
		runMeasured("main.firstFunction", firstFunction, budget*7/10)
	}
	runMeasured("main.secondFunction", secondFunction, budget*3/10)
	fmt.Println("done")
	io.Copy(io.Discard, os.Stdin)
}
