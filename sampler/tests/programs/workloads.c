// Workloads that measure their own thread CPU time for each function.
//
// Usage: workloads NAME MILLISECONDS [ARGUMENT...]
// It prints `ready`, waits for a line on stdin, runs, prints `FUNCTION VALUE` lines and `done`, and
// exits at the end of stdin.
#define _GNU_SOURCE
#include <openssl/evp.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <zlib.h>

#define MILLISECOND_NS 1000000LL
#define OUT_OF_LINE __attribute__((noipa))

typedef void (*step_function)(void);

// Shared with child processes.
static atomic_llong *totals;
static volatile uint64_t sink;
static unsigned char input[1 << 16], output[1 << 17];
static long long budget_ns;

static long long read_clock(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static inline __attribute__((always_inline)) void compute(void) {
  uint64_t state = sink;
  for (int i = 0; i < 50000; i++) state = state * 6364136223846793005ULL + (state >> 7);
  sink = state;
}

OUT_OF_LINE void first_function(void) { compute(); }
OUT_OF_LINE void second_function(void) { compute(); }
OUT_OF_LINE void third_function(void) { compute(); }

OUT_OF_LINE void compress_input(void) {
  uLongf size = sizeof output;
  compress2(output, &size, input, sizeof input, 6);
  sink += size;
}

OUT_OF_LINE void run_openssl(void) {
  int size;
  EVP_Digest(input, sizeof input, output, NULL, EVP_sha256(), NULL);
  EVP_Digest(input, sizeof input, output, NULL, EVP_sha512(), NULL);
  EVP_Digest(input, sizeof input, output, NULL, EVP_sha1(), NULL);
  const EVP_CIPHER *ciphers[] = {EVP_aes_256_gcm(), EVP_chacha20_poly1305()};
  for (int i = 0; i < 2; i++) {
    EVP_CIPHER_CTX *context = EVP_CIPHER_CTX_new();
    EVP_EncryptInit(context, ciphers[i], input, input);
    EVP_EncryptUpdate(context, output, &size, input, sizeof input);
    EVP_CIPHER_CTX_free(context);
  }
}

OUT_OF_LINE void read_monotonic_clock(void) {
  for (int i = 0; i < 5000; i++) sink += read_clock(CLOCK_MONOTONIC);
}

// Calls `step` for `duration_ns` of thread CPU time, and adds the time to `totals[index]`.
static OUT_OF_LINE void run_measured(int index, step_function step, long long duration_ns) {
  long long start = read_clock(CLOCK_THREAD_CPUTIME_ID), elapsed;
  do step();
  while ((elapsed = read_clock(CLOCK_THREAD_CPUTIME_ID) - start) < duration_ns);
  totals[index] += elapsed;
}

static void run_split(const char *name, step_function step) {
  run_measured(0, step, budget_ns * 7 / 10);
  run_measured(1, second_function, budget_ns * 3 / 10);
  printf("%s %lld\nsecond_function %lld\n", name, totals[0], totals[1]);
}

static void *block_forever(void *unused) {
  for (;;) poll(NULL, 0, -1);
  return unused;
}

static long long task_ns;

static void *run_short_task(void *unused) {
  run_measured(0, first_function, task_ns * 7 / 10);
  run_measured(1, second_function, task_ns * 3 / 10);
  return unused;
}

static void *run_long_task(void *unused) {
  pthread_setname_np(pthread_self(), "long-task");
  run_measured(2, third_function, budget_ns / 2);
  return unused;
}

// Half of the CPU time is in one long thread, and half in short threads or processes.
static void run_short_tasks(int uses_processes) {
  pthread_t long_thread, short_thread;
  pthread_create(&long_thread, NULL, run_long_task, NULL);
  while (totals[0] + totals[1] < budget_ns / 2) {
    if (!uses_processes) {
      pthread_create(&short_thread, NULL, run_short_task, NULL);
      pthread_join(short_thread, NULL);
    } else if (fork() == 0) {
      run_short_task(NULL);
      _exit(0);
    } else {
      wait(NULL);
    }
  }
  pthread_join(long_thread, NULL);
  printf("first_function %lld\nsecond_function %lld\nthird_function %lld\n", totals[0], totals[1],
         totals[2]);
}

static pthread_barrier_t start_barrier, end_barrier;

static void *run_light_task(void *unused) {
  pthread_barrier_wait(&start_barrier);
  run_measured(0, first_function, 4 * MILLISECOND_NS);
  pthread_barrier_wait(&end_barrier);
  return block_forever(unused);
}

static void start_light_threads(int thread_count) {
  pthread_t thread;
  pthread_barrier_init(&start_barrier, NULL, thread_count + 1);
  pthread_barrier_init(&end_barrier, NULL, thread_count + 1);
  for (int i = 0; i < thread_count; i++) pthread_create(&thread, NULL, run_light_task, NULL);
}

// Half of the CPU time is in the first thread, and half in threads that use 4 ms each.
static void run_light_threads(void) {
  pthread_barrier_wait(&start_barrier);
  pthread_barrier_wait(&end_barrier);
  run_measured(1, second_function, totals[0]);
  printf("first_function %lld\nsecond_function %lld\n", totals[0], totals[1]);
}

static inline __attribute__((always_inline)) void wait_measured(int index, long long duration_ns) {
  long long start = read_clock(CLOCK_MONOTONIC);
  nanosleep(&(struct timespec){0, duration_ns}, NULL);
  totals[index] += read_clock(CLOCK_MONOTONIC) - start;
}

OUT_OF_LINE void wait_long(void) { wait_measured(0, task_ns * 7 / 10); }
OUT_OF_LINE void wait_short(void) { wait_measured(1, task_ns * 3 / 10); }

static inline __attribute__((always_inline)) void touch_pages(int index, size_t size) {
  struct rusage before, after;
  char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(memory, size, MADV_NOHUGEPAGE);
  getrusage(RUSAGE_THREAD, &before);
  for (size_t offset = 0; offset < size; offset += 4096) memory[offset] = 1;
  getrusage(RUSAGE_THREAD, &after);
  totals[index] += (after.ru_minflt - before.ru_minflt) * getpagesize();
  munmap(memory, size);
}

OUT_OF_LINE void touch_many_pages(void) { touch_pages(0, 900 << 12); }
OUT_OF_LINE void touch_few_pages(void) { touch_pages(1, 100 << 12); }

// Its frames are larger than the sampler's stack copy.
OUT_OF_LINE void recurse(int depth) {
  volatile char buffer[4096];
  buffer[0] = 0;
  if (depth > 0) recurse(depth - 1);
  else run_measured(0, first_function, budget_ns);
  sink += buffer[0];
}

// Runs a loop in anonymous memory, as a JIT compiler would.
static void run_generated_code(int is_frameless) {
#if defined(__x86_64__)
  // push rbp; mov rbp, rsp; mov ecx, 100000; loop: dec ecx; jnz loop; pop rbp; ret
  static const unsigned char code[] = {0x55, 0x48, 0x89, 0xe5, 0xb9, 0xa0, 0x86, 0x01,
                                       0x00, 0xff, 0xc9, 0x75, 0xfc, 0x5d, 0xc3};
#else
  // stp x29, x30, [sp, -16]!; mov x29, sp; mov w0, 65535; loop: subs w0, w0, 1; b.ne loop;
  // ldp x29, x30, [sp], 16; ret
  static const uint32_t code[] = {0xa9bf7bfd, 0x910003fd, 0x529fffe0, 0x71000400,
                                  0x54ffffe1, 0xa8c17bfd, 0xd65f03c0};
#endif
  char *memory = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  memcpy(memory, code, sizeof code);
#if defined(__x86_64__)
  // Replaces the prologue and the epilogue with nop.
  if (is_frameless) memset(memory, 0x90, 4), memory[sizeof code - 2] = 0x90;
#endif
  mprotect(memory, 4096, PROT_READ | PROT_EXEC);
  __builtin___clear_cache(memory, memory + sizeof code);
  run_measured(0, (step_function)memory, budget_ns);
  printf("address %lld\n", (long long)memory);
}

int main(int argument_count, char **arguments) {
  const char *name = arguments[1];
  long long parameter = argument_count > 3 ? atoll(arguments[3]) : 0;
  budget_ns = atoll(arguments[2]) * MILLISECOND_NS;
  task_ns = parameter * 1000;
  totals = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  for (size_t i = 0; i < sizeof input; i++) input[i] = 'a' + rand() % 8;
  setvbuf(stdin, NULL, _IONBF, 0);
  setvbuf(stdout, NULL, _IOLBF, 0);
  for (int i = 0; !strcmp(name, "blocked") && i < parameter; i++) {
    pthread_t thread;
    pthread_create(&thread, NULL, block_forever, NULL);
  }
  if (!strcmp(name, "light-threads")) start_light_threads(parameter);
  puts("ready");
  getchar();

  if (!strcmp(name, "split") || !strcmp(name, "blocked")) {
    run_split("first_function", first_function);
  } else if (!strcmp(name, "zlib")) {
    run_split("compress_input", compress_input);
  } else if (!strcmp(name, "openssl")) {
    run_split("run_openssl", run_openssl);
  } else if (!strcmp(name, "vdso")) {
    run_split("read_monotonic_clock", read_monotonic_clock);
  } else if (!strcmp(name, "short-threads") || !strcmp(name, "short-processes")) {
    run_short_tasks(!strcmp(name, "short-processes"));
  } else if (!strcmp(name, "light-threads")) {
    run_light_threads();
  } else if (!strcmp(name, "waits")) {
    while (totals[0] + totals[1] < budget_ns) wait_long(), wait_short();
    printf("wait_long %lld\nwait_short %lld\n", totals[0], totals[1]);
  } else if (!strcmp(name, "page-faults")) {
    while (read_clock(CLOCK_THREAD_CPUTIME_ID) < budget_ns) touch_many_pages(), touch_few_pages();
    printf("touch_many_pages %lld\ntouch_few_pages %lld\n", totals[0], totals[1]);
  } else if (!strcmp(name, "deep")) {
    recurse(20);
  } else if (!strcmp(name, "generated")) {
    run_generated_code(parameter);
  } else if (!strcmp(name, "exec") || !strcmp(name, "spawn")) {
    run_measured(2, third_function, budget_ns);
    if (!strcmp(name, "exec") || fork() == 0) execv(arguments[3], arguments + 3);
    wait(NULL);
  } else {
    return 2;
  }
  puts("done");
  while (getchar() != EOF) {}
}
