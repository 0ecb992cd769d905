// The Python objects that the core works with. `checking/bridge.py` hands them over, once.
#pragma once

#include "classes.h"
#include "cpython.h"
#include "inline_attribute.h"
#include "trails.h"

namespace neuraltypes {

struct Runtime {
  explicit Runtime(py::kwargs objects) : given(std::move(objects)) {}

  const py::kwargs given;
  const py::buffer_info clock_buffer = py::buffer(given["clock"]).request(true);

  // An ordinary call reads only these, which lie together.
  const py::object checks = given["checks"];
  const py::object unobserved = given["unobserved"];
  const Slot switch_on{py::type::of(checks), "on"};
  const py::object tag = given["Tag"];
  const InlineAttribute tag_attribute{interned(given["tag_key"].cast<std::string>().c_str()), given["probe"]};
  uint64_t& clock = *static_cast<uint64_t*>(clock_buffer.ptr);

  const py::object typing = given["Typing"];
  const py::object absent = given["absent"];
  const py::object entry_of = given["entry_of"];
  const py::object native_plan = given["native_plan"];
  const py::object python_call = given["python_call"];
  const py::object python_begin = given["python_begin"];
  const py::object adopt = given["adopt"];
  const py::object type_error = given["NeuralTypeError"];

  const py::object accepts = given["accepts"];
  const py::object says_no_more = given["says_no_more"];
  const py::object is_live = given["is_live"];

  const py::object semantic_checks = given["semantic_checks"];

  const py::object sym_int = given["SymInt"];
  const Classes mapping{given["Mapping"]};
  const Classes collections{given["collections"]};
  const py::frozenset builtin_collections = given["builtin_collections"];
  const int max_depth = given["max_depth"].cast<int>();
  const Py_ssize_t max_values = given["max_values"].cast<Py_ssize_t>();

  const py::object class_name = interned("__class__");
  const py::object function_name = interned("function");
  const py::object dataclass_fields = interned("__dataclass_fields__");
  const py::object attrs_fields = interned("__attrs_attrs__");
  const py::object pydantic_fields = interned("__pydantic_fields__");

  bool is_on(const py::object& which) const { return switch_on.of(which) == Py_True; }

  // Asks for what every call reads behind a pointer.
  [[gnu::always_inline]] void prefetch_shared() const {
    prefetch(switch_on.address_in(checks));
    prefetch(switch_on.address_in(unobserved));
    prefetch(&clock);
  }
};

// Never destroyed: static destructors run after the interpreter has gone.
inline const Runtime* runtime = nullptr;

inline void configure(py::kwargs objects) {
  alignas(Runtime) static std::byte storage[sizeof(Runtime)];  // On the heap it would be one more cold page.
  runtime = new (storage) Runtime(std::move(objects));
}

}  // namespace neuraltypes
