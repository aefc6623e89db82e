/* Has a thread in each kind of wait. It ends when its input closes. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static pthread_mutex_t mutexes[3] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};
static pthread_rwlock_t table_lock = PTHREAD_RWLOCK_INITIALIZER;
static pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
static pthread_barrier_t barrier;

static void *lock_both(void *index) {
    pthread_mutex_lock(&mutexes[index != NULL]);
    pthread_barrier_wait(&barrier);
    pthread_mutex_lock(&mutexes[index == NULL]);
    return index;
}

static void *wait_for_job(void *argument) {
    pthread_mutex_lock(&mutexes[2]);
    pthread_cond_wait(&condition, &mutexes[2]);
    return argument;
}

static void *read_table(void *argument) {
    pthread_rwlock_rdlock(&table_lock);
    return argument;
}

static void *sleep_forever(void *argument) {
    sleep(3600);
    return argument;
}

static void *join_thread(void *thread) {
    pthread_join((pthread_t)thread, NULL);
    return thread;
}

static pthread_t start_thread(const char *name, void *(*function)(void *), void *argument) {
    pthread_t thread;
    pthread_create(&thread, NULL, function, argument);
    pthread_setname_np(thread, name);
    return thread;
}

int main(void) {
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_rwlock_wrlock(&table_lock);
    start_thread("left", lock_both, NULL);
    start_thread("right", lock_both, &barrier);
    start_thread("idle", wait_for_job, NULL);
    start_thread("reader", read_table, NULL);
    start_thread("joiner", join_thread, (void *)start_thread("sleeper", sleep_forever, NULL));
    puts("ready");
    fflush(stdout);
    while (getchar() != EOF) {}
}
