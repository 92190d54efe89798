// For LD_PRELOAD: holds the large reads and writes of files to DISK_RATE bytes a second in all.
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <thread>

using Clock = std::chrono::steady_clock;

// Books the disk when it is made, and waits for the end of its turn when it goes.
struct Turn {
  Clock::time_point end;

  Turn(int file, size_t size) {
    static const char* rate = getenv("DISK_RATE");
    static std::mutex mutex;
    static Clock::time_point free_from;
    struct stat status;
    if (!rate || size < 65536 || fstat(file, &status) || !S_ISREG(status.st_mode)) return;
    std::lock_guard<std::mutex> lock(mutex);
    auto lasts = std::chrono::nanoseconds(long(size / atof(rate) * 1e9));
    end = free_from = std::max(free_from, Clock::now()) + lasts;
  }

  ~Turn() { std::this_thread::sleep_until(end); }
};

extern "C" ssize_t pread(int file, void* data, size_t size, off_t offset) {
  static auto real = (ssize_t (*)(int, void*, size_t, off_t))dlsym(RTLD_NEXT, "pread");
  Turn turn(file, size);
  return real(file, data, size, offset);
}

extern "C" ssize_t read(int file, void* data, size_t size) {
  static auto real = (ssize_t (*)(int, void*, size_t))dlsym(RTLD_NEXT, "read");
  Turn turn(file, size);
  return real(file, data, size);
}

extern "C" ssize_t write(int file, const void* data, size_t size) {
  static auto real = (ssize_t (*)(int, const void*, size_t))dlsym(RTLD_NEXT, "write");
  Turn turn(file, size);
  return real(file, data, size);
}
