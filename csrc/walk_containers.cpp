// The walk through lists, mappings, records and unions.
#include "walk.h"

namespace neuraltypes {

py::object named_part(PyObject* value, bool is_mapping, PyObject* name) {
  if (PyDict_CheckExact(value)) {
    PyObject* found = PyDict_GetItemWithError(value, name);
    if (found == nullptr && PyErr_Occurred()) throw py::error_already_set();
    return held(found);
  }
  const py::object fields = held(class_attribute(Py_TYPE(value), runtime->dataclass_fields.ptr()));
  if (fields && checked(PySequence_Contains(fields.ptr(), name))) return optional_attribute(value, name);
  const bool has_entry = is_mapping && checked(PySequence_Contains(value, name));
  return has_entry ? owned(PyObject_GetItem(value, name)) : py::object();
}

Verdict Walk::container(const Node* node, PyObject* value, int depth) {
  switch (node->kind) {
    case Node::repeated:
      return repeated(*node, value, depth);
    case Node::positional:
      return positional(*node, value, depth);
    case Node::record:
      return record(*node, value, depth);
    case Node::choice:
      return choice(*node, value, depth);
    case Node::instance:
      return passes_if(node->classes.has(value));
    case Node::unresolved:
      return Verdict::passes;
    default:
      return Verdict::fails;
  }
}

// Tells whether a container is within the limits on nesting and on the number of values.
bool Walk::enter(Py_ssize_t length, int depth) {
  if (depth >= runtime->max_depth || length > budget_) return false;
  budget_ -= length;
  return true;
}

template <typename Check>
Verdict Walk::each(PyObject* collection, int depth, Check check_item) {
  const bool indexed = PyList_CheckExact(collection) || PyTuple_CheckExact(collection);
  const Py_ssize_t length = indexed ? Py_SIZE(collection) : checked(PyObject_Size(collection));
  if (!enter(length, depth)) return Verdict::unsure;
  const py::object items = indexed ? held(collection) : owned(PySequence_Tuple(collection));
  for (Py_ssize_t index = 0;; ++index) {
    if (Py_SIZE(items.ptr()) != length) return Verdict::unsure;  // It was changed under the walk.
    if (index == length) return Verdict::passes;
    const py::object item = held(PySequence_Fast_GET_ITEM(items.ptr(), index));
    const Verdict verdict = check_item(item.ptr(), static_cast<size_t>(index));
    if (verdict != Verdict::passes) return verdict;
  }
}

Verdict Walk::lists(const Node& node, PyObject* value, int depth, int level) {
  return each(value, depth, [&](PyObject* item, size_t) { return leaf(node, item, depth + 1, level); });
}

Verdict Walk::repeated(const Node& node, PyObject* value, int depth) {
  if (!node.classes.has(value)) return Verdict::fails;
  const Node* wanted = node.parts.front().node;
  if (node.keyed) return mapping(wanted, value, depth);
  // Looking into an iterator would use it up.
  if (!PyList_Check(value) && !PyTuple_Check(value) && !runtime->collections.has(value))
    return Verdict::passes;
  return each(value, depth, [&](PyObject* item, size_t) { return check(wanted, item, depth + 1); });
}

Verdict Walk::mapping(const Node* item, PyObject* value, int depth) {
  if (!PyDict_CheckExact(value) && !PyODict_CheckExact(value)) {
    return each(value, depth, [&](PyObject* key, size_t) {
      return check(item, owned(PyObject_GetItem(value, key)).ptr(), depth + 1);
    });
  }
  const Py_ssize_t length = PyDict_GET_SIZE(value);
  if (!enter(length, depth)) return Verdict::unsure;
  Py_ssize_t position = 0, count = 0;
  for (PyObject* entry = nullptr; PyDict_Next(value, &position, nullptr, &entry);) {
    if (++count > length) return Verdict::unsure;  // It was changed under the walk.
    const Verdict verdict = check(item, held(entry).ptr(), depth + 1);
    if (verdict != Verdict::passes) return verdict;
  }
  return count == length ? Verdict::passes : Verdict::unsure;
}

Verdict Walk::positional(const Node& node, PyObject* value, int depth) {
  if (!node.classes.has(value)) return Verdict::fails;
  if (static_cast<size_t>(checked(PyObject_Size(value))) != node.parts.size()) return Verdict::fails;
  return each(value, depth, [&](PyObject* item, size_t index) {
    return index < node.parts.size() ? check(node.parts[index].node, item, depth + 1) : Verdict::unsure;
  });
}

Verdict Walk::record(const Node& node, PyObject* value, int depth) {
  if (!(node.keyed ? runtime->mapping : node.classes).has(value)) return Verdict::fails;
  if (!enter(static_cast<Py_ssize_t>(node.parts.size()), depth)) return Verdict::unsure;
  for (const Field& field : node.parts) {
    const py::object item =
        node.keyed ? named_part(value, true, field.name) : optional_attribute(value, field.name);
    const Verdict verdict = item ? check(field.node, item.ptr(), depth + 1) : passes_if(!field.required);
    if (verdict != Verdict::passes) return verdict;
  }
  return Verdict::passes;
}

Verdict Walk::choice(const Node& node, PyObject* value, int depth) {
  if (node.overlaps) return Verdict::unsure;
  const size_t mark = sizes_.mark(), passed = passed_.size();
  for (const Field& arm : node.parts) {
    const Verdict verdict = check(arm.node, value, depth);
    if (verdict != Verdict::fails) return verdict;
    sizes_.undo(mark);
    passed_.truncate(passed);
  }
  return Verdict::fails;
}

}  // namespace neuraltypes
