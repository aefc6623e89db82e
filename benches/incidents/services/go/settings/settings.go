// Package settings holds runtime overrides, with the environment as the fallback.
package settings

import (
	"net/url"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
)

var overrides atomic.Pointer[url.Values]

func Replace(values url.Values) {
	overrides.Store(&values)
}

func String(key string) string {
	if values := overrides.Load(); values != nil && values.Has(key) {
		return values.Get(key)
	}
	return os.Getenv(strings.ToUpper(key))
}

func Int(key string, fallback int) int {
	if value, err := strconv.Atoi(String(key)); err == nil {
		return value
	}
	return fallback
}
