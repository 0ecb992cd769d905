#include "entry.h"

#include <frameobject.h>

#include "call.h"
#include "literals.h"
#include "pending.h"
#include "routes.h"
#include "trails.h"

namespace neuraltypes {
namespace {

// What the first call reads from the site. An entry that is being unpickled has no whole site yet.
struct alignas(64) Target {
  explicit Target(py::handle site)
      : function(get(site, "function")),
        is_method(flag(site, "is_method")),
        plans(site),
        suspends(flag(site, "suspends")),
        only_result_follows(flag(site, "only_result_follows")) {}

  const py::object function;
  const bool is_method;
  Plans plans;
  const bool suspends, only_result_follows;
  py::object python_call;  // Null until a call is handed to Python.
};

// Neither member is cleared before the entry dies, so a running call needs no reference of its own.
// Any cycle through an entry passes through a dict or a cell, which the collector clears.
struct Entry {
  PyObject base;
  PyObject* site;
  Target* target;
};

Entry& as_entry(PyObject* self) { return *reinterpret_cast<Entry*>(self); }

[[gnu::noinline, gnu::cold]] Target& read_site(Entry& entry, const Arguments& arguments) {
  const py::handle site = entry.site;
  if (arguments.positional) get(site, "require_typing")(py::handle(arguments.values[0]));
  auto target = std::make_unique<Target>(site);
  if (entry.target == nullptr) entry.target = target.release();  // Unless another thread was quicker.
  return *entry.target;
}

// Makes the call and checks its result, or returns `otherwise()` if the arguments do not pass.
// `finish(call, result)` takes over if the result does not.
template <typename Otherwise, typename Finish>
PyObject* checked_call(const Entry& entry, const Arguments& arguments, Otherwise otherwise, Finish finish) {
  Call call(entry.site, entry.target->plans.find(arguments), arguments);
  if (RARELY(!call.walk().inputs_pass())) return otherwise();
  auto result = py::reinterpret_steal<py::object>(arguments.pass_to(entry.target->function));
  if (USUALLY(result) && RARELY(!call.result_passes(result.ptr()))) finish(call, result);
  return result.release().ptr();
}

void finish_in_python(const Call& call, py::handle result) { call.in_python().attr("finish")(result); }

// While checks are off, no declaration is read.
PyObject* call_unchecked(const Entry& entry, const Arguments& arguments) {
  if (entry.target) return arguments.pass_to(entry.target->function);
  const auto function =
      py::reinterpret_steal<py::object>(PyObject_GetAttr(entry.site, runtime->function_name.ptr()));
  return function ? arguments.pass_to(function) : nullptr;
}

[[gnu::noinline]] PyObject* call_in_python(const Entry& entry, const Arguments& arguments) {
  py::object& python_call = entry.target->python_call;
  if (!python_call) {
    py::object made = runtime->python_call(py::handle(entry.site));
    if (!python_call) python_call = std::move(made);  // Unless another thread was quicker.
  }
  return arguments.pass_to(python_call);
}

FLATTEN PyObject* call(PyObject* self, PyObject* const* values, Py_ssize_t count, PyObject* names) {
  return from_python([&] {
    Entry& entry = as_entry(self);
    const Arguments arguments{values, count, names};
    if (!runtime->is_on(runtime->checks)) return call_unchecked(entry, arguments);
    if (entry.target == nullptr) read_site(entry, arguments);
    const auto in_python = [&] { return call_in_python(entry, arguments); };
    if (!runtime->is_on(runtime->unobserved)) return in_python();
    return checked_call(entry, arguments, in_python, finish_in_python);
  });
}

PyObject* begin(PyObject* self, PyObject* const* values, Py_ssize_t count, PyObject* names) {
  return from_python([&] {
    Entry& entry = as_entry(self);
    const Arguments arguments{values, count, names};
    if (runtime->is_on(runtime->checks) && runtime->is_on(runtime->unobserved)) {
      Target& target = entry.target ? *entry.target : read_site(entry, arguments);
      const HeldPlan plan = target.plans.find(arguments);
      if (target.only_result_follows && !plan.plan->checks_outputs) {  // Nothing needs the walk later.
        if (Walk(*plan.plan, arguments).inputs_pass()) return Py_NewRef(Py_None);
      } else if (py::object pending = begin_call(entry.site, plan, arguments, target.suspends)) {
        return pending.release().ptr();
      }
    }
    return arguments.pass_to(runtime->python_begin(py::handle(entry.site)));
  });
}

// Raises an error about a result as the wrapper would have: from its line, without the checker's frames.
[[gnu::noinline, gnu::cold]] void finish_without_frame(py::handle wrapper, const Call& call,
                                                       py::handle result) {
  try {
    finish_in_python(call, result);
  } catch (py::error_already_set& error) {
    if (!error.matches(runtime->type_error)) throw;
    const py::object source = wrapper.attr("__code__");
    const py::bytes file = owned(PyUnicode_EncodeFSDefault(source.attr("co_filename").ptr()));
    const auto name = source.attr("co_name").cast<std::string>();
    PyCodeObject* empty = PyCode_NewEmpty(PyBytes_AS_STRING(file.ptr()), name.c_str(),
                                          source.attr("co_firstlineno").cast<int>());
    const py::object code = owned(reinterpret_cast<PyObject*>(empty));
    PyFrameObject* frame =
        PyFrame_New(PyThreadState_Get(), empty, PyFunction_GET_GLOBALS(wrapper.ptr()), nullptr);
    const py::object frame_owner = owned(reinterpret_cast<PyObject*>(frame));
    PyErr_SetRaisedException(error.value().attr("with_traceback")(py::none()).release().ptr());
    PyTraceBack_Here(frame);
    throw py::error_already_set();
  }
}

PyObject* entry_cell_of(PyObject* wrapper) {
  PyObject* cells = PyFunction_GET_CLOSURE(wrapper);
  return PyTuple_GET_ITEM(cells, PyTuple_GET_SIZE(cells) - 2);
}

bool is_entry_call(PyObject* object) {
  return USUALLY(object && PyCFunction_CheckExact(object) &&
                 PyCFunction_GET_FUNCTION(object) == as_method(call));
}

// Python has not bound these arguments. If they do not fit the signature, then either the walk refuses them
// and the wrapper raises Python's own error, or it passes them and the function raises the same one.
//
// All of an ordinary call is inlined here, and starts a page: with cold caches each page costs about 60 ns.
// `FLATTEN` stops at a function that is `always_inline`, so all below such a function must be so too.
FLATTEN [[gnu::hot, gnu::aligned(4096)]] PyObject* routed_call(PyObject* wrapper, PyObject* const* values,
                                                               size_t count, PyObject* names) {
  const auto in_frame = [&] { return interpret(wrapper, values, count, names); };
  Trail& trail = trail_of(wrapper);
  trail.follow();
  runtime->prefetch_shared();
  PyObject* cell = entry_cell_of(wrapper);
  const py::object method = held(PyCell_GET(cell));  // A reloader may put something else in the cell.
  if (RARELY(!is_entry_call(method.ptr()) || frames_are_intercepted())) return in_frame();
  const Entry& entry = as_entry(PyCFunction_GET_SELF(method.ptr()));
  const Arguments arguments{values, PyVectorcall_NARGS(count), names};
  if (RARELY(!runtime->is_on(runtime->checks))) return call_unchecked(entry, arguments);
  if (RARELY(entry.target == nullptr || !runtime->is_on(runtime->unobserved))) return in_frame();
  if (RARELY(arguments.positional == 0) && entry.target->is_method) return in_frame();
  const Target& target = *entry.target;
  const auto& [owner, plan] = target.plans.latest();
  const Port* ports = plan ? plan->inputs.first : nullptr;
  trail = {{cell, method.ptr(), &entry.target, &target, target.function.ptr(), owner.ptr(), plan, ports}};
  return from_python([&] {
    return checked_call(entry, arguments, in_frame, [wrapper](const Call& call, py::handle result) {
      finish_without_frame(wrapper, call, result);
    });
  });
}

PyObject* reduce(PyObject* self, PyObject*) {
  return Py_BuildValue("O(O)", runtime->entry_of.ptr(), as_entry(self).site);
}

PyObject* create(PyTypeObject* cls, PyObject* args, PyObject*) {
  PyObject* site = nullptr;
  if (!PyArg_ParseTuple(args, "O:Entry", &site)) return nullptr;
  PyObject* self = cls->tp_alloc(cls, 0);
  if (self != nullptr) as_entry(self).site = Py_NewRef(site);
  return self;
}

int traverse_entry(PyObject* self, visitproc visit, void* arg) {
  const Entry& entry = as_entry(self);
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(entry.site);
  if (entry.target == nullptr) return 0;
  Py_VISIT(entry.target->function.ptr());
  Py_VISIT(entry.target->python_call.ptr());
  return entry.target->plans.traverse(visit, arg);
}

void destroy_entry(PyObject* self) {
  PyObject_GC_UnTrack(self);
  delete as_entry(self).target;
  Py_XDECREF(as_entry(self).site);
  free_instance(self);
}

PyMethodDef entry_methods[] = {
    {"call", as_method(call), METH_FASTCALL | METH_KEYWORDS,
     "call($self, /, *args, **kwargs)\n--\n\nCheck a call of the site's function, and make it."},
    {"begin", as_method(begin), METH_FASTCALL | METH_KEYWORDS,
     "begin($self, /, *args, **kwargs)\n--\n\nCheck the arguments of a call that the caller will make."},
    {"__reduce__", reduce, METH_NOARGS, nullptr},
    {}};

PyType_Slot entry_slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                             {Py_tp_traverse, reinterpret_cast<void*>(traverse_entry)},
                             {Py_tp_dealloc, reinterpret_cast<void*>(destroy_entry)},
                             {Py_tp_methods, entry_methods},
                             {}};

PyType_Spec entry_spec = {"neuraltypes._native.Entry", sizeof(Entry), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE, entry_slots};

}  // namespace

py::object make_entry_class() { return owned(PyType_FromSpec(&entry_spec)); }

void route_wrapper(py::handle wrapper) {
  PyObject* cells = PyFunction_Check(wrapper.ptr()) ? PyFunction_GET_CLOSURE(wrapper.ptr()) : nullptr;
  if (cells == nullptr || PyTuple_GET_SIZE(cells) < 2) throw py::type_error("expected a wrapper");
  set_route(wrapper, routed_call);
}

}  // namespace neuraltypes
