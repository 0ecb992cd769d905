// The bindings of `neuraltypes._native`. `_native.pyi` says what each is for.
#include <pybind11/stl.h>

#include "attributes.h"
#include "body_checks.h"
#include "constructors.h"
#include "entry.h"
#include "pending.h"
#include "plan.h"
#include "runtime.h"
#include "tensors.h"

namespace neuraltypes {
namespace {

PyObject* require_tensor(py::handle value) {
  if (!is_tensor(value.ptr())) throw py::type_error("expected a tensor");
  return value.ptr();
}

std::optional<std::vector<int64_t>> direct_sizes(py::handle tensor) {
  const DirectTensor direct(require_tensor(tensor));
  if (!direct) return std::nullopt;
  return std::vector(direct.sizes(), direct.sizes() + direct.rank());
}

// A plan holds the user's classes, and they hold their methods' plans.
void let_plans_be_collected(PyHeapTypeObject* heap_type) {
  heap_type->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
  heap_type->ht_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    return py::detail::is_holder_constructed(self) ? py::handle(self).cast<const Plan&>().traverse(visit, arg)
                                                   : 0;
  };
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using py::literals::operator""_a;
  py::class_<Plan>(module, "Plan", py::is_final(), py::custom_type_setup(let_plans_be_collected))
      .def(py::init<py::object>(), "plan"_a);
  module.attr("Entry") = make_entry_class();
  make_pending_class();
  module.def("route_wrapper", route_wrapper, "wrapper"_a);
  module.def("route_checks", route_checks, "of_check"_a, "of_variable"_a, "state"_a);

  module.def("set_immutable_classes", set_immutable_classes, "classes"_a);
  module.def("memoize_constructor", memoize_constructor, "cls"_a, "on"_a);
  module.def("attribute_path", attribute_path, "names"_a);
  module.def("use_module_getattr", use_module_getattr, "function"_a);
  module.def("use_torch", use_torch, "tensor"_a, "parameter"_a, "slow_stamp"_a);
  module.def("use_layout", use_layout, "found"_a);
  module.def("direct_sizes", direct_sizes, "tensor"_a);
  module.def("stamp", [](py::handle tensor) { return stamp_of(require_tensor(tensor)); }, "tensor"_a);
  module.def("configure", &configure);
}

}  // namespace neuraltypes
