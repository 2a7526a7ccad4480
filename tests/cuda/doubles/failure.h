// How the doubles refuse a call. Inside them a failure is an exception that carries a library's own
// error code; each entry point turns it into that code.

#ifndef TESTS_CUDA_DOUBLES_FAILURE_H_
#define TESTS_CUDA_DOUBLES_FAILURE_H_

#include <sstream>
#include <string>

namespace lockstep::doubles {

template <typename Code>
struct Failure {
  Code code;
  std::string misuse;  // empty if the caller did no wrong, as when memory runs out
};

template <typename... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename Code, typename... Parts>
[[noreturn]] void Refuse(Code code, const Parts&... parts) {
  throw Failure<Code>{code, Text(parts...)};
}

template <typename Code, typename... Parts>
void Require(bool holds, Code code, const Parts&... parts) {
  if (!holds) Refuse(code, parts...);
}

// Ends the call with a code that a correct program can meet.
template <typename Code>
[[noreturn]] void Answer(Code code) {
  throw Failure<Code>{code, ""};
}

}  // namespace lockstep::doubles

#endif  // TESTS_CUDA_DOUBLES_FAILURE_H_
