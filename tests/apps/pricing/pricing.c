// Uses most of a core until it is killed, nine tenths of it in apply_discounts.
#include <stdint.h>

static volatile uint64_t total;

__attribute__((noipa)) static void apply_discounts(void) {
  for (uint64_t index = 0; index < 900000; index++) total = total * 31 + index;
}

__attribute__((noipa)) static void add_taxes(void) {
  for (uint64_t index = 0; index < 100000; index++) total = total * 33 + index;
}

int main(void) {
  for (;;) {
    apply_discounts();
    add_taxes();
  }
}
