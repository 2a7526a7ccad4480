// Text in aligned columns. Cells may hold users' names, so control characters are removed.

#ifndef RUNTIME_REPORT_TABLE_H_
#define RUNTIME_REPORT_TABLE_H_

#include <string>
#include <vector>

namespace lockstep::runtime {

class Table {
 public:
  // A heading that starts with '>' aligns its column to the right.
  explicit Table(std::vector<std::string> headings);

  void Add(std::vector<std::string> row);

  // Indented lines, or one that says "none". Columns with only empty cells are left out.
  [[nodiscard]] std::string Format() const;

 private:
  std::vector<bool> right_aligned_;
  std::vector<std::vector<std::string>> rows_;  // the headings first
};

}  // namespace lockstep::runtime

#endif  // RUNTIME_REPORT_TABLE_H_
