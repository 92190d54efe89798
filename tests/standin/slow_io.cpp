// A slow disk and a slow link, for LD_PRELOAD. SLOW_DISK and SLOW_LINK are the seconds by which
// each large read or send is delayed. Only MLX's own threads are slowed: the host may wait.
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

static void delay(const char* setting, size_t size, size_t large) {
  const char* seconds = getenv(setting);
  if (seconds && size >= large && gettid() != getpid()) usleep(atof(seconds) * 1e6);
}

extern "C" ssize_t pread(int file, void* data, size_t size, off_t offset) {
  static auto real = (ssize_t (*)(int, void*, size_t, off_t))dlsym(RTLD_NEXT, "pread");
  delay("SLOW_DISK", size, 4096);
  return real(file, data, size, offset);
}

extern "C" ssize_t send(int socket, const void* data, size_t size, int flags) {
  static auto real = (ssize_t (*)(int, const void*, size_t, int))dlsym(RTLD_NEXT, "send");
  delay("SLOW_LINK", size, 4096);
  return real(socket, data, size, flags);
}
