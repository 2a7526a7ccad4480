// MKL and libxsmm are opened at run time, so that the build does not need them.

#ifndef BENCHMARKS_DENSE_SHARED_OBJECT_H_
#define BENCHMARKS_DENSE_SHARED_OBJECT_H_

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace lockstep::benchmarks {

// It stays loaded, and those that are opened later see its symbols.
class SharedObject {
 public:
  explicit SharedObject(const std::string& path)
      : handle_(dlopen(path.c_str(), RTLD_LAZY | RTLD_GLOBAL)) {
    if (handle_ == nullptr) Fail();
  }

  template <typename Function>
  Function* Find(const char* name) const {
    void* symbol = dlsym(handle_, name);
    if (symbol == nullptr) Fail();
    return reinterpret_cast<Function*>(symbol);
  }

 private:
  [[noreturn]] static void Fail() {
    throw std::runtime_error(std::string(dlerror()) +
                             "; give --blas the folder that `tools/environment blas` prints");
  }

  void* handle_;
};

}  // namespace lockstep::benchmarks

#endif  // BENCHMARKS_DENSE_SHARED_OBJECT_H_
