#include "compiler/diagnostics.h"

#include "ops/core/location.h"

namespace lockstep {
namespace {

// Names come from the user's files, and must not be able to drive the terminal.
std::string printable(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char c) { return (c < ' ' && c != '\n') || c == 0x7f; }, '?');
  return text;
}

std::string describe(const mlir::Diagnostic& diagnostic, const std::string& fallback,
                     bool located) {
  using Severity = mlir::DiagnosticSeverity;
  const SourceLine source = located ? sourceOf(diagnostic.getLocation()) : SourceLine();
  const std::string message = diagnostic.str();
  std::string text = source.file.empty() ? fallback : source.file;
  if (message.find(fallback) != std::string::npos && source.file.empty()) text.clear();
  if (source.line > 0) text += ":" + std::to_string(source.line);
  if (!text.empty()) text += ": ";
  const Severity severity = diagnostic.getSeverity();
  if (severity == Severity::Note) {
    text += "note: ";
  } else if (!text.empty() || !fallback.empty()) {
    text += severity == Severity::Error ? "error: " : "warning: ";
  }
  text += message;
  if (!source.module.empty()) text += " (in module '" + source.module + "')";
  return printable(text) + "\n";
}

}  // namespace

DiagnosticPrinter::DiagnosticPrinter(mlir::MLIRContext* context, llvm::raw_ostream& out,
                                     std::string fallback)
    : ScopedDiagnosticHandler(context) {
  context->printOpOnDiagnostic(false);
  setHandler([&out, fallback = std::move(fallback)](mlir::Diagnostic& diagnostic) {
    out << describe(diagnostic, fallback, true);
    for (const mlir::Diagnostic& note : diagnostic.getNotes()) {
      out << describe(note, "", note.getLocation() != diagnostic.getLocation());
    }
    return mlir::success();
  });
}

}  // namespace lockstep
