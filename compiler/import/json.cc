#include "compiler/import/json.h"

#include <limits>
#include <vector>

#include "compiler/import/nesting.h"
#include "llvm/ADT/StringExtras.h"
#include "ops/core/shape_inference.h"

namespace lockstep::pt2 {
namespace {

namespace json = llvm::json;
using llvm::StringRef;

// The longest list or object that is parsed whole.
constexpr size_t kLongestParsed = size_t{16} << 10;

// The place of the quote that ends the string at `start`, or else the text's length.
size_t endOfString(StringRef text, size_t start) {
  size_t place = start + 1;
  while (place < text.size() && text[place] != '"') place += text[place] == '\\' ? 2 : 1;
  return std::min(place, text.size());
}

// The texts of a list's items, or of an object's keys and values in turn. Null if it is not JSON,
// as far as that shows without parsing them.
std::optional<std::vector<StringRef>> cutIntoMembers(StringRef container) {
  const bool object = container.front() == '{';
  if (container.back() != (object ? '}' : ']')) return std::nullopt;
  const StringRef text = container.drop_front().drop_back().trim();
  std::vector<StringRef> members;
  size_t start = 0;
  int64_t depth = 0;
  for (size_t place = 0; place < text.size(); ++place) {
    const char c = text[place];
    if (c == '"') {
      place = endOfString(text, place);
      if (place == text.size()) return std::nullopt;
    } else if (c == ',' || c == ':') {
      if (depth > 0) continue;
      if ((c == ':') != (object && members.size() % 2 == 0)) return std::nullopt;
      members.push_back(text.slice(std::exchange(start, place + 1), place).trim());
    } else if (c == '[' || c == '{') {
      ++depth;
    } else if (c == ']' || c == '}') {
      if (--depth < 0) return std::nullopt;
    } else if (!llvm::isSpace(c) && !llvm::isAlnum(c) && c != '-' && c != '+' && c != '.') {
      return std::nullopt;
    }
  }
  if (!text.empty()) members.push_back(text.drop_front(start).trim());
  if (depth != 0 || (object && members.size() % 2 != 0)) return std::nullopt;
  return members;
}

}  // namespace

struct Json::File {
  std::string name, text;

  // The places in LLVM's messages count from the start of `part`.
  [[noreturn]] void refuse(StringRef part, const llvm::Twine& problem) const {
    throw ProgramError(name + " is not valid JSON in the value at byte " +
                       llvm::Twine(part.data() - text.data()) + ": " + problem);
  }

  json::Value parse(StringRef part) const {
    llvm::Expected<json::Value> value = json::parse(part);
    if (!value) refuse(part, toString(value.takeError()));
    return std::move(*value);
  }
};

struct Json::Piece {
  std::shared_ptr<const File> file;
  json::Value value;
  std::optional<std::vector<StringRef>> members;  // if it was cut; `value` then holds their numbers
};

Json Json::parse(std::string text, StringRef name) {
  expectShallow(text, name);
  const auto file = std::make_shared<const File>(File{name.str(), std::move(text)});
  return open(file, StringRef(file->text).trim(), name);
}

Json Json::open(const std::shared_ptr<const File>& file, StringRef text, StringRef name) {
  const auto piece = std::make_shared<Piece>(Piece{file, nullptr});
  if (text.size() <= kLongestParsed || (text.front() != '[' && text.front() != '{')) {
    piece->value = file->parse(text);
    return {piece, &piece->value, name};
  }
  std::optional<std::vector<StringRef>> members = cutIntoMembers(text);
  if (!members) file->refuse(text, "it is cut short, or a character is out of place");
  if (text.front() == '[') {
    piece->value = json::Array(llvm::seq(std::ssize(*members)));
  } else {
    json::Object fields;
    for (int64_t place = 0; place < std::ssize(*members); place += 2) {
      const json::Value key = file->parse((*members)[place]);
      const std::optional<StringRef> word = key.getAsString();
      if (!word) file->refuse((*members)[place], "a key must be a string");
      fields[word->str()] = place + 1;
    }
    piece->value = std::move(fields);
  }
  piece->members = std::move(members);
  return {piece, &piece->value, name};
}

Json Json::member(const json::Value* value, StringRef name) const {
  if (value == nullptr || !piece_->members) return {piece_, value, name};
  return open(piece_->file, (*piece_->members)[value->getAsInteger().value_or(0)], name);
}

template <typename T>
T Json::checked(T found, StringRef expected) const {
  if (found) return found;
  throw ProgramError("the archive is malformed: '" + name_ + "' should be " + expected);
}

const json::Value& Json::present() const { return *checked(value_, "present"); }
const json::Array& Json::array() const { return *checked(present().getAsArray(), "a list"); }
const json::Object& Json::object() const { return *checked(present().getAsObject(), "an object"); }

bool Json::truth() const { return *checked(present().getAsBoolean(), "a boolean"); }
int64_t Json::integer() const { return *checked(present().getAsInteger(), "an integer"); }
std::string Json::text() const { return checked(present().getAsString(), "a string")->str(); }

std::optional<int64_t> Json::optionalInteger() const {
  return isNull() ? std::nullopt : std::optional(integer());
}

double Json::real() const {
  using Limits = std::numeric_limits<double>;
  if (isText() && text() == "NaN") return Limits::quiet_NaN();
  if (isText() && text() == "Infinity") return Limits::infinity();
  if (isText() && text() == "-Infinity") return -Limits::infinity();
  return *checked(present().getAsNumber(), "a number");
}

Json Json::operator[](StringRef key) const { return member(object().get(key), key); }

Json Json::choice() const {
  checked(object().size() == 1, "one of several cases");
  return *fields().begin();
}

}  // namespace lockstep::pt2
