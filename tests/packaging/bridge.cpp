// Runs one call of a CPU kernel in this process, on behalf of bridge.py in another.
//
//   bridge LIBRARY KERNEL FILE [FIELD...]
//
// FILE starts with the kernel's struct of 64-bit fields, and holds all the memory that it reads and writes.
// Each FIELD is the number of a pointer, which arrives as an offset into FILE.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

static int fail(const char* reason) {
  std::fprintf(stderr, "bridge: %s\n", reason);
  return 2;
}

int main(int count, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  void* kernel = library ? dlsym(library, arguments[2]) : nullptr;
  if (!kernel) return fail(dlerror());

  const int file = open(arguments[3], O_RDWR);
  void* memory = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) return fail("cannot map the file");

  auto* fields = static_cast<int64_t*>(memory);
  for (int i = 4; i < count; ++i) fields[std::atoi(arguments[i])] += reinterpret_cast<int64_t>(memory);
  return reinterpret_cast<int (*)(const void*)>(kernel)(memory);
}
