// Package accounts keeps balances and their journal.
package accounts

import (
	"sync"
	"time"

	"example.com/gateway/settings"
)

type Book struct {
	balanceMutex, journalMutex sync.Mutex
	balances                   map[int]int
	journal                    []int
}

func NewBook() *Book {
	return &Book{balances: map[int]int{}}
}

func (b *Book) Transfer(accountID, amount int) int {
	b.balanceMutex.Lock()
	defer b.balanceMutex.Unlock()
	b.balances[accountID] += amount
	b.journalMutex.Lock()
	defer b.journalMutex.Unlock()
	b.journal = append(b.journal, accountID)
	return b.balances[accountID]
}

func (b *Book) Reconcile() {
	b.journalMutex.Lock()
	defer b.journalMutex.Unlock()
	if window := settings.Int("settlement_window_ms", 0); window > 0 {
		time.Sleep(time.Duration(window) * time.Millisecond)
		b.balanceMutex.Lock()
		defer b.balanceMutex.Unlock()
		for _, accountID := range b.journal {
			delete(b.balances, accountID)
		}
	}
	b.journal = b.journal[:0]
}
