// The walk through lists, mappings, records and unions. Its twin is `checking/walk_containers.py`.
#include "records.h"
#include "walk.h"

namespace neuraltypes {
namespace {

[[gnu::noinline]] Verdict instance(const Node& node, PyObject* value) {
  if (!node.classes.has(value)) return Verdict::fails;
  if (node.values) {
    PyObject* const* first = PySequence_Fast_ITEMS(node.values);
    PyObject* const* last = first + PyTuple_GET_SIZE(node.values);
    return passes_if(std::find(first, last, value) != last ||
                     checked(PySequence_Contains(node.values, value)));
  }
  return passes_if(!node.bases || !PyType_Check(value) || checked(PyObject_IsSubclass(value, node.bases)));
}

// In a long-running program each tensor, and each part of one, lies on a page of its own. So a loop asks for
// the objects far ahead of it, and for the parts of those that have arrived.
constexpr Py_ssize_t kFarAhead = 8;
[[gnu::always_inline]] inline void look_ahead(PyObject* const* items) {
  prefetch(items[kFarAhead]);
  prefetch_fields(items[kFarAhead / 2]);
}

// The margin that CPython keeps on the stack has room for a few levels.
void require_stack_at(int depth) {
  if (depth % 4 == 2) require_stack();
}

}  // namespace

Verdict Walk::any(const Node& node, PyObject* value, int depth) {
  switch (node.kind) {
    case Node::leaf:
      return leaf(node, value, depth, 0);
    case Node::repeated:
      return repeated(node, value, depth);
    case Node::positional:
      return positional(node, value, depth);
    case Node::record:
      return record(node, value, depth);
    case Node::choice:
      return choice(node, value, depth);
    case Node::instance:
      return instance(node, value);
    case Node::unresolved:
      return Verdict::passes;
    default:
      return Verdict::fails;
  }
}

// Collections

// Tells whether a container is within the limits on nesting and on the number of values.
bool Walk::enter(Py_ssize_t length, int depth) {
  require_stack_at(depth);
  if (depth >= runtime->max_depth || length > runtime->max_values - values_) return false;
  values_ += length;
  return true;
}

// Tells whether to look into a container for which no array is declared.
bool Walk::enter_plain(PyObject* value, int depth) {
  require_stack_at(depth);
  const bool indexed = PyList_CheckExact(value) || PyTuple_CheckExact(value);
  if (!indexed && !PyTuple_Check(value) && !runtime->builtin_collections.contains(py::type::handle_of(value)))
    return false;
  const Py_ssize_t length = indexed ? Py_SIZE(value) : checked(PyObject_Size(value));
  if (depth >= runtime->max_depth || length > runtime->max_values - plain_values_) return false;
  plain_values_ += length;
  return true;
}

// A `plain` collection has been entered already. `check_item` borrows each item.
template <typename Check>
Verdict Walk::each(PyObject* collection, bool plain, int depth, Check check_item) {
  const bool indexed = PyList_CheckExact(collection) || PyTuple_CheckExact(collection);
  const Py_ssize_t length = indexed ? Py_SIZE(collection) : checked(PyObject_Size(collection));
  if (!plain && !enter(length, depth)) return Verdict::unsure;
  const py::object items = indexed ? held(collection) : owned(PySequence_Tuple(collection));
  for (Py_ssize_t index = 0;; ++index) {
    if (Py_SIZE(items.ptr()) != length) return Verdict::unsure;  // It was changed under the walk.
    if (index == length) return Verdict::passes;
    if (index + kFarAhead < length) look_ahead(PySequence_Fast_ITEMS(items.ptr()) + index);
    const Verdict verdict =
        check_item(PySequence_Fast_GET_ITEM(items.ptr(), index), static_cast<size_t>(index));
    if (verdict != Verdict::passes) return verdict;
  }
}

Verdict Walk::lists(const Node& node, PyObject* value, int depth, int level) {
  if (level < node.array.depth) return outer_lists(node, value, depth, level);
  const bool head_serves = node.head.rank >= 0 && level == node.array.depth;
  return each(value, false, depth, [&](PyObject* item, size_t) {
    return by_head(node.head, head_serves, item, on_outputs_,
                   [&] { return leaf(node, item, depth + 1, level); });
  });
}

// Apart from `lists`, so that each level of a deep nest does not pay to set up the loop over tensors.
Verdict Walk::outer_lists(const Node& node, PyObject* value, int depth, int level) {
  return each(value, false, depth, [&](PyObject* item, size_t) {
    if (PyList_CheckExact(item) && level + 1 < node.array.depth)
      return outer_lists(node, item, depth + 1, level + 1);
    return leaf(node, held(item).ptr(), depth + 1, level);
  });
}

Verdict Walk::repeated(const Node& node, PyObject* value, int depth) {
  if (!node.classes.has(value)) return Verdict::fails;
  if (node.plain && !enter_plain(value, depth)) return Verdict::passes;
  if (node.keyed) return mapping(node, value, depth);
  // Looking into an iterator would use it up.
  if (!PyList_Check(value) && !PyTuple_Check(value) && !node.plain && !runtime->collections.has(value))
    return Verdict::passes;
  const Node* wanted = node.parts.front().node;
  return each(value, node.plain, depth,
              [&](PyObject* item, size_t) { return check(wanted, item, depth + 1); });
}

Verdict Walk::mapping(const Node& node, PyObject* value, int depth) {
  const Node *wanted = node.parts.front().node, *wanted_key = node.parts.back().node;
  const auto check_entry = [&](PyObject* key, PyObject* item) {
    const Verdict verdict = wanted_key ? any(*wanted_key, held(key).ptr(), depth + 1) : Verdict::passes;
    return verdict == Verdict::passes ? check(wanted, item, depth + 1) : verdict;
  };
  if (!PyDict_CheckExact(value) && !PyODict_CheckExact(value)) {
    return each(value, node.plain, depth, [&](PyObject* key, size_t) {
      const py::object alive = held(key);
      return check_entry(key, owned(PyObject_GetItem(value, key)).ptr());
    });
  }
  const Py_ssize_t length = PyDict_GET_SIZE(value);
  if (!node.plain && !enter(length, depth)) return Verdict::unsure;
  Py_ssize_t position = 0, count = 0;
  for (PyObject *key = nullptr, *entry = nullptr; PyDict_Next(value, &position, &key, &entry);) {
    if (++count > length) return Verdict::unsure;  // It was changed under the walk.
    const Verdict verdict = check_entry(key, held(entry).ptr());
    if (verdict != Verdict::passes) return verdict;
  }
  return count == length ? Verdict::passes : Verdict::unsure;
}

// Tuples and records

Verdict Walk::positional(const Node& node, PyObject* value, int depth) {
  if (!node.classes.has(value)) return Verdict::fails;
  if (static_cast<size_t>(checked(PyObject_Size(value))) != node.parts.size()) return Verdict::fails;
  if (node.plain && !enter_plain(value, depth)) return Verdict::passes;
  const auto fields = [&] {
    return each(value, node.plain, depth, [&](PyObject* item, size_t index) {
      return index < node.parts.size() ? check(node.parts[index].node, item, depth + 1) : Verdict::unsure;
    });
  };
  return node.scoped ? sizes_.in_scope(value, node.own, fields) : fields();
}

Verdict Walk::record(const Node& node, PyObject* value, int depth) {
  if (!(node.keyed ? runtime->mapping : node.classes).has(value)) return Verdict::fails;
  if (node.plain) return Verdict::passes;
  if (!enter(static_cast<Py_ssize_t>(node.parts.size()), depth)) return Verdict::unsure;
  return sizes_.in_scope(value, node.own, [&] {
    for (const Field& field : node.parts) {
      const py::object item =
          node.keyed ? NamedParts(value, true)[field.name] : optional_attribute(value, field.name);
      const Verdict verdict = item ? check(field.node, item.ptr(), depth + 1) : passes_if(!field.required);
      if (verdict != Verdict::passes) return verdict;
    }
    return Verdict::passes;
  });
}

// Unions

// Only Python follows two arms at once. So where a second arm could change the outcome, it must fail.
Verdict Walk::choice(const Node& node, PyObject* value, int depth) {
  const Sizes::Mark mark = sizes_.mark();
  const size_t passed = passed_.size();
  const Node* fitting = nullptr;
  if (node.head.bare) node.head.dtype_codes = node.head.leaf->head.dtype_codes;
  for (const Field& arm : node.parts) {
    const Verdict verdict = check(arm.node, value, depth);
    if (verdict == Verdict::unsure) return verdict;
    if (verdict == Verdict::passes) {
      if (fitting) return Verdict::unsure;
      const bool overlaps = on_outputs_ ? node.overlaps : node.sizes_overlap;
      if (!overlaps || &arm == &node.parts.back() || (sizes_.mark() == mark && passed_.size() == passed))
        return verdict;
      fitting = arm.node;
    }
    sizes_.undo(mark);
    passed_.truncate(passed);
  }
  return fitting ? check(fitting, value, depth) : Verdict::fails;
}

}  // namespace neuraltypes
