/* Preloaded into a server, it puts the time of day AHEAD by so many seconds. libfaketime cannot do
 * that for a Redis that is linked with jemalloc. */

#include <sys/time.h>
#include <time.h>

int gettimeofday(struct timeval *restrict time, void *restrict zone) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    time->tv_sec = now.tv_sec + AHEAD;
    time->tv_usec = now.tv_nsec / 1000;
    return 0;
}
