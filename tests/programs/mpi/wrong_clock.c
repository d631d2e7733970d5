/* Preloaded, it makes the wall clock of host2 an hour fast. */
#include <string.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time)
{
    struct utsname names;
    int result = (int)syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_REALTIME && uname(&names) == 0 && !strcmp(names.nodename, "host2"))
        time->tv_sec += 3600;
    return result;
}
