// Ring's threads spin while they wait for a socket. Where ranks share a machine's cores, that
// takes the cores from compute. With this library in LD_PRELOAD, they sleep.
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <sys/types.h>

// One thread serves both directions of a socket, so it must not wait long for either.
static const timespec LONGEST = {0, 500000};

#define SLEEPY(name, event)                                                       \
  extern "C" ssize_t name(int fd, void* data, size_t size, int flags) {           \
    static auto real = (ssize_t (*)(int, void*, size_t, int))dlsym(RTLD_NEXT, #name); \
    ssize_t done = real(fd, data, size, flags);                                   \
    if (done < 0 && errno == EAGAIN) {                                            \
      pollfd socket = {fd, event, 0};                                             \
      ppoll(&socket, 1, &LONGEST, nullptr);                                       \
      errno = EAGAIN;                                                             \
    }                                                                             \
    return done;                                                                  \
  }

SLEEPY(recv, POLLIN)
SLEEPY(send, POLLOUT)
