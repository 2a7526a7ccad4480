// Reads JSON of any length in little more memory than its text takes.
//
// LLVM's tree takes kilobytes for each object, which is many times the text. So a long list or
// object is only cut into the texts of its members, and each of those is parsed when it is asked
// for, and freed with the last Json that points into it.

#ifndef COMPILER_IMPORT_JSON_H_
#define COMPILER_IMPORT_JSON_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <ranges>
#include <string>

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/JSON.h"

namespace lockstep::pt2 {

// A JSON value under a name. Asking for a type that it does not have throws a ProgramError, and so
// does reaching text that is not JSON.
class Json {
 public:
  static Json parse(std::string text, llvm::StringRef name);

  const std::string& name() const { return name_; }
  bool isNull() const { return value_ == nullptr || value_->getAsNull(); }
  bool isText() const { return value_ != nullptr && value_->getAsString(); }
  bool isList() const { return value_ != nullptr && value_->getAsArray() != nullptr; }

  bool truth() const;
  int64_t integer() const;
  std::optional<int64_t> optionalInteger() const;
  double real() const;
  std::string text() const;

  // Null if the object has no such field.
  Json operator[](llvm::StringRef key) const;
  // A union is an object with one field, named for the case.
  Json choice() const;

  // These two make each member as it is visited.
  auto items() const {
    return std::views::transform(array(), [self = *this](const llvm::json::Value& item) {
      return self.member(&item, self.name_);
    });
  }
  auto fields() const {
    return llvm::map_range(object(), [self = *this](const auto& field) {
      return self.member(&field.second, field.first);
    });
  }

 private:
  struct File;
  struct Piece;

  Json(std::shared_ptr<const Piece> piece, const llvm::json::Value* value, llvm::StringRef name)
      : piece_(std::move(piece)), value_(value), name_(name) {}
  static Json open(const std::shared_ptr<const File>& file, llvm::StringRef text,
                   llvm::StringRef name);
  Json member(const llvm::json::Value* value, llvm::StringRef name) const;

  template <typename T>
  T checked(T found, llvm::StringRef expected) const;
  const llvm::json::Value& present() const;
  const llvm::json::Array& array() const;
  const llvm::json::Object& object() const;

  std::shared_ptr<const Piece> piece_;  // which holds `value_`
  const llvm::json::Value* value_;
  std::string name_;
};

}  // namespace lockstep::pt2

#endif  // COMPILER_IMPORT_JSON_H_
