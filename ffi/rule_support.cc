// Gives Python the kernels' headers, and takes from it the function that compiles a rule.
#include <stdexcept>

#include "bindings.h"
#include "handlers/rule_call.h"

namespace nb = nanobind;

namespace jax_fused {
namespace {

// The sources that this module's own kernels were built from, so that the two can't differ.
constexpr const char* kHeaders[][2] = {
#include "kernel_headers.inc"
};

KernelImage call_resolver(nb::handle resolver, std::string_view program, int major, int minor) {
  const nb::gil_scoped_acquire interpreter;
  try {
    const nb::object image =
        resolver(nb::str(program.data(), program.size()), nb::make_tuple(major, minor));
    const auto code = nb::cast<nb::bytes>(image.attr("code"));
    return {{code.c_str(), code.size()},
            nb::cast<nb::str>(image.attr("name")).c_str(),
            nb::cast<int>(image.attr("shared_bytes")),
            nb::cast<int>(image.attr("parameter_bytes"))};
  } catch (const nb::python_error& error) {
    throw std::runtime_error(nb::str(error.value()).c_str());
  }
}

}  // namespace

void bind_rule_support(nb::module_& module) {
  module.attr("max_rule_operands") = RuleOperands::kCapacity;

  module.def("kernel_headers", [] {
    nb::dict headers;
    for (const auto& [name, text] : kHeaders) headers[name] = text;
    return headers;
  });

  // The caller keeps the function alive.
  module.def("set_program_resolver", [](nb::handle resolver) {
    set_program_resolver([resolver](std::string_view program, int major, int minor) {
      return call_resolver(resolver, program, major, minor);
    });
  });
}

}  // namespace jax_fused
