// Package catalog prices and searches products.
package catalog

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand"
	"net/http"
	"regexp"
	"sort"
	"strings"
	"sync"
	"time"

	"example.com/gateway/settings"
)

type Product struct {
	ID, Cents         int
	Name, Description string
}

type View struct {
	Product
	Price, Stock int
	Related      []Product
}

type Service struct {
	products     []Product
	promotion    *regexp.Regexp
	relatedCache sync.Map
	meterMutex   sync.Mutex
	viewCount    int
	historyMutex sync.Mutex
	history      [][]byte
	shards       []int
}

func NewService() *Service {
	words := strings.Fields("oak steel linen lamp chair table shelf rug blue green small large")
	pickWords := func(count int) string {
		picked := make([]string, count)
		for index := range picked {
			picked[index] = words[rand.Intn(len(words))]
		}
		return strings.Join(picked, " ")
	}
	service := &Service{promotion: regexp.MustCompile(`(oak|steel|linen) \w+ \w+ (set|pack)`), shards: make([]int, 4)}
	for id := 0; id < 3000; id++ {
		service.products = append(service.products, Product{id, 500 + rand.Intn(50000), pickWords(3), pickWords(30)})
	}
	return service
}

func (s *Service) View(id int) (View, error) {
	product := s.products[id%len(s.products)]
	stock, err := fetchStock(id)
	s.recordUsage()
	s.rememberView(product)
	return View{product, s.applyPromotions(product), stock, s.listRelated(product)}, err
}

func fetchStock(id int) (int, error) {
	address, client := settings.String("inventory_address"), settings.String("host_name")
	response, err := http.Get(fmt.Sprintf("http://%s/stock/%d?client=%s", address, id, client))
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	var level struct{ Quantity int }
	err = json.NewDecoder(response.Body).Decode(&level)
	return level.Quantity, err
}

func (s *Service) applyPromotions(product Product) int {
	price := product.Cents
	for remaining := settings.Int("active_promotions", 8); remaining > 0; remaining-- {
		if s.promotion.MatchString(product.Description) {
			price = price * 95 / 100
		}
	}
	return price
}

func (s *Service) listRelated(product Product) []Product {
	if cached, ok := s.relatedCache.Load(product.ID); ok {
		return cached.([]Product)
	}
	var related []Product
	for _, other := range s.products {
		if other.Name == product.Name {
			related = append(related, other)
		}
	}
	s.relatedCache.Store(product.ID, related)
	return related
}

func (s *Service) recordUsage() {
	s.meterMutex.Lock()
	defer s.meterMutex.Unlock()
	s.viewCount++
	time.Sleep(time.Duration(settings.Int("audit_commit_delay_ms", 0)) * time.Millisecond)
}

func (s *Service) rememberView(product Product) {
	if size := settings.Int("price_history_kib", 0) * 1024; size > 0 {
		snapshot := bytes.Repeat([]byte(product.Name), size/len(product.Name))
		s.historyMutex.Lock()
		defer s.historyMutex.Unlock()
		s.history = append(s.history, snapshot)
	}
}

// RebalanceShards recounts the products of each shard.
func (s *Service) RebalanceShards() {
	shardCount := settings.Int("shard_count", len(s.shards))
	for shard := 0; shard < shardCount; shard++ {
		s.shards[shard] = len(s.products) / shardCount
	}
}

func (s *Service) Search(query string) string {
	var matches []*Product
	for index := range s.products {
		if strings.Contains(s.products[index].Name, query) {
			matches = append(matches, &s.products[index])
		}
	}
	sort.Slice(matches, func(left, right int) bool { return matches[left].Cents < matches[right].Cents })
	if pageSize := settings.Int("search_page_size", 10); len(matches) > pageSize {
		matches = matches[:pageSize]
	}
	return formatRows(matches)
}

func formatRows(products []*Product) string {
	csv := "id,name,description,price\n"
	for _, product := range products {
		csv += fmt.Sprintf("%d,%s,%s,%d\n", product.ID, product.Name, product.Description, product.Cents)
	}
	return csv
}
