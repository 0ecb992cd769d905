// The walk at a tensor or array.
#include "walk.h"

namespace neuraltypes {
namespace {

bool has_rank(const Leaf& leaf, int64_t rank) { return leaf.min_rank <= rank && rank <= leaf.max_rank; }

bool takes_dtype(const Leaf& leaf, const py::object& dtype) {
  if (leaf.passed_dtypes.has(dtype.ptr())) return true;
  if (!dtype || !checked(PySequence_Contains(leaf.dtypes, dtype.ptr()))) return false;
  leaf.passed_dtypes.add(dtype.ptr());
  return true;
}

uint64_t bit_for(int32_t code) { return 0 <= code && code < 64 ? uint64_t{1} << code : 0; }

bool has_passed(const Leaf& leaf, int32_t code) { return leaf.passed_dtype_codes & bit_for(code); }

bool takes_dtype(const Leaf& leaf, PyObject* tensor, int32_t code) {
  if (!has_passed(leaf, code) && !takes_dtype(leaf, dtype_of(tensor))) return false;
  leaf.passed_dtype_codes |= bit_for(code);
  return true;
}

}  // namespace

bool poses(PyObject* value) {
  if (is_plain_builtin(Py_TYPE(value))) return false;
  return !owned(PyObject_GetAttr(value, runtime->class_name.ptr())).is(py::type::handle_of(value));
}

// `level` counts the lists around `value` that belong to the leaf.
Verdict Walk::any_leaf(const Node& node, PyObject* value, int depth, int level) {
  const Leaf& array = node.array;
  const bool tensorial = is_tensor(value);
  if (!tensorial) {
    if (value == Py_None && array.optional && (level == 0 || array.strict)) return Verdict::passes;
    if (!PyList_Check(value) && !PyTuple_Check(value)) {
      if (poses(value)) return Verdict::unsure;
    } else if (level < array.depth || array.any_depth || !array.strict) {
      return lists(node, value, depth, level + 1);
    }
  }
  if (level != array.depth && !array.any_depth && (level != 0 || array.strict)) return Verdict::fails;
  if (node.classes && !node.classes.has(value)) return Verdict::fails;
  if (tensorial) return tensor(array, value);
  return array.has_shape ? public_shape(array, value) : Verdict::passes;
}

Verdict Walk::tensor(const Leaf& leaf, PyObject* value) {
  const DirectTensor direct(value);
  // A lookup, or a dtype that is new, runs Python code, and then nothing may be borrowed from the tensor.
  const bool borrows = direct && !leaf.has_lookups && (!leaf.dtypes || has_passed(leaf, direct.dtype()));
  if (leaf.has_shape) {
    const Verdict verdict = borrows ? direct_shape(leaf, direct) : copied_shape(leaf, value);
    if (verdict != Verdict::passes) return verdict;
  }
  if (on_outputs_) {
    if (leaf.sets_tag) passed_.push_back({held(value), &leaf});
    return Verdict::passes;
  }
  if (plan_.output_tags) seen_.add(value, borrows ? direct.stamp() : stamp_of(value));
  if (!leaf.tags) return Verdict::passes;
  const Tag tag(value);
  return passes_if(!tag || tag.type() == leaf.type || !runtime->is_on(runtime->semantic_checks) ||
                   accepts(leaf, value, tag));
}

inline Verdict Walk::direct_shape(const Leaf& leaf, const DirectTensor& direct) {
  const int64_t rank = direct.rank();
  if (!has_rank(leaf, rank)) return rank < 0 ? Verdict::unsure : Verdict::fails;
  if (!leaf.has_sizes) return Verdict::passes;
  int64_t* sizes = nullptr;
  return direct.sizes(sizes) ? sizes_.match(leaf, sizes, static_cast<size_t>(rank), *port_) : Verdict::unsure;
}

Verdict Walk::copied_shape(const Leaf& leaf, PyObject* value) {
  const DirectTensor direct(value);
  if (!direct) return public_shape(leaf, value);
  const int64_t rank = direct.rank();
  int64_t* sizes = nullptr;
  if (rank < 0 || !direct.sizes(sizes)) return Verdict::unsure;
  Shape shape;
  for (int64_t axis = 0; axis < rank; ++axis) shape.push_back(sizes[axis]);
  if (!has_rank(leaf, rank) || (leaf.dtypes && !takes_dtype(leaf, value, direct.dtype())))
    return Verdict::fails;
  return sizes_.match(leaf, shape.begin(), shape.size(), *port_);
}

Verdict Walk::public_shape(const Leaf& leaf, PyObject* value) {
  Shape shape;
  const ShapeRead read = read_shape(value, shape);
  if (read == ShapeRead::not_plain_numbers) return Verdict::unsure;
  if (read == ShapeRead::absent) return is_tensor(value) ? Verdict::unsure : passes_if(!leaf.strict);
  if (!has_rank(leaf, static_cast<int64_t>(shape.size()))) return Verdict::fails;
  if (leaf.dtypes || (leaf.strict && !is_tensor(value))) {
    const py::object dtype = dtype_of(value);
    if (!dtype || (leaf.dtypes && !takes_dtype(leaf, dtype))) return Verdict::fails;
  }
  return sizes_.match(leaf, shape.begin(), shape.size(), *port_);
}

}  // namespace neuraltypes
