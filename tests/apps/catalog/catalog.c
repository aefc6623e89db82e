// Once the file `start` exists, uses 0.3 s of CPU time in parse_request, and then as many
// milliseconds as its argument in scan_catalog. It then prints "done", and sleeps.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static volatile uint64_t total;

__attribute__((always_inline)) static inline void use_cpu(long milliseconds) {
  clock_t end = clock() + milliseconds * (CLOCKS_PER_SEC / 1000);
  while (clock() < end) {
    for (uint64_t index = 0; index < 1000000; index++) total = total * 31 + index;
  }
}

__attribute__((noipa)) static void parse_request(void) { use_cpu(300); }

__attribute__((noipa)) static void scan_catalog(long milliseconds) { use_cpu(milliseconds); }

__attribute__((noipa)) static void handle_request(long scan_milliseconds) {
  parse_request();
  scan_catalog(scan_milliseconds);
}

int main(int argc, char **argv) {
  if (argc != 2) return 2;
  while (access("start", F_OK) != 0) usleep(50000);
  handle_request(atol(argv[1]));
  puts("done");
  fflush(stdout);
  sleep(600);
}
