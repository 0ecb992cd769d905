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

bool takes_dtype(const Leaf& leaf, PyObject* tensor, int32_t code) {
  const uint64_t bit = 0 <= code && code < 64 ? uint64_t{1} << code : 0;
  if (leaf.passed_dtype_codes & bit) return true;
  if (!takes_dtype(leaf, dtype_of(tensor))) return false;
  leaf.passed_dtype_codes |= bit;
  return true;
}

}  // namespace

bool poses(PyObject* value) {
  if (!PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_HEAPTYPE) &&
      Py_TYPE(value)->tp_getattro == PyObject_GenericGetAttr) {
    return false;
  }
  return !owned(PyObject_GetAttr(value, runtime->class_name.ptr())).is(py::type::handle_of(value));
}

// `level` counts the lists around `value` that belong to the leaf.
Verdict Walk::leaf(const Node& node, PyObject* value, int depth, int level) {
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
  if (leaf.has_shape) {
    const DirectTensor direct(value);
    const Verdict verdict = direct ? direct_shape(leaf, value, direct) : public_shape(leaf, value);
    if (verdict != Verdict::passes) return verdict;
  }
  if (on_outputs_) {
    if (leaf.tags) passed_.push_back({held(value), &leaf});
    return Verdict::passes;
  }
  if (plan_.output_tags) seen_.add(value, stamp_of(value));
  if (!leaf.tags) return Verdict::passes;
  const Tag tag(value);
  return passes_if(!tag || tag.type() == leaf.type || !runtime->is_on(runtime->semantic_checks) ||
                   accepts(leaf, value, tag));
}

Verdict Walk::direct_shape(const Leaf& leaf, PyObject* value, const DirectTensor& direct) {
  const int64_t rank = direct.rank();
  if (rank < 0) return Verdict::unsure;
  if (!has_rank(leaf, rank)) return Verdict::fails;
  const bool sized = !leaf.sized.empty() || leaf.run;
  Shape shape;
  if (sized && !direct.copy_sizes(rank, shape)) return Verdict::unsure;
  if (leaf.dtypes && !takes_dtype(leaf, value, direct.dtype())) return Verdict::fails;
  return sized ? sizes_.match(leaf, shape, *port_) : Verdict::passes;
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
  return sizes_.match(leaf, shape, *port_);
}

}  // namespace neuraltypes
