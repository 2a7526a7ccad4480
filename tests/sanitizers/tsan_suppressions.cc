// Reports that come only from libraries whose atomics ThreadSanitizer cannot see.

// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" const char* __tsan_default_suppressions() {
  // The prebuilt Abseil counts a status's references down.
  return "race:absl::*::Status::Unref\n";
}
