#include "check/watchdog.h"

#include <pthread.h>
#include <time.h>
#include <unistd.h>

static struct {
  pthread_mutex_t lock;
  int milliseconds;
  double since; /* 0 while nothing is watched */
  Result watched;
} dog = {PTHREAD_MUTEX_INITIALIZER};

double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* It keeps the lock, so the main thread reports no more. Handlers at exit would wait for the GPU.
 */
static void *patrol(void *unused) {
  for (;; usleep(10000)) {
    pthread_mutex_lock(&dog.lock);
    if (dog.since != 0 && 1000 * (seconds_now() - dog.since) > dog.milliseconds)
      break;
    pthread_mutex_unlock(&dog.lock);
  }
  fail(&dog.watched.verdict, "it did not end within %d ms", dog.milliseconds);
  report(&dog.watched);
  _exit(end_report());
  return unused;
}

bool start_watchdog(int milliseconds) {
  pthread_t thread;
  dog.milliseconds = milliseconds;
  return pthread_create(&thread, NULL, patrol, NULL) == 0;
}

void watch(const Result *result) {
  pthread_mutex_lock(&dog.lock);
  dog.watched = (Result){result->name, result->kernel};
  dog.since = seconds_now();
  pthread_mutex_unlock(&dog.lock);
}

void stop_watching(void) {
  pthread_mutex_lock(&dog.lock);
  dog.since = 0;
  pthread_mutex_unlock(&dog.lock);
}

void fail_watched(const char *reason) {
  pthread_mutex_lock(&dog.lock);
  if (dog.milliseconds == 0 || dog.since == 0)
    return;
  fail(&dog.watched.verdict, "%s", reason);
  report(&dog.watched);
  end_report();
}
