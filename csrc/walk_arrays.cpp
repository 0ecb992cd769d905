// The walk at a tensor or array.
#include "walk.h"

namespace neuraltypes {
namespace {

bool takes_dtype(const Leaf& leaf, const py::object& dtype) {
  if (leaf.passed_dtypes.has(dtype.ptr())) return true;
  if (!dtype || !checked(PySequence_Contains(leaf.dtypes, dtype.ptr()))) return false;
  leaf.passed_dtypes.add(dtype.ptr());
  return true;
}

bool takes_dtype(const Leaf& leaf, PyObject* tensor, int32_t code) {
  if (!leaf.has_passed_dtype(code) && !takes_dtype(leaf, dtype_of(tensor))) return false;
  leaf.passed_dtype_codes |= Leaf::bit_for(code);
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

Verdict Walk::copied_shape(const Leaf& leaf, PyObject* value) {
  const DirectTensor direct(value);
  if (!direct) return public_shape(leaf, value);
  const int64_t rank = direct.rank();
  const int64_t* sizes = direct.sizes();
  Shape shape;
  for (int64_t axis = 0; axis < rank; ++axis) shape.push_back(sizes[axis]);
  if (!leaf.takes_rank(rank) || (leaf.dtypes && !takes_dtype(leaf, value, direct.dtype())))
    return Verdict::fails;
  return sizes_.match(leaf, shape.begin(), shape.size(), *port_);
}

Verdict Walk::public_shape(const Leaf& leaf, PyObject* value) {
  Shape shape;
  const ShapeRead read = read_shape(value, shape);
  if (read == ShapeRead::not_plain_numbers) return Verdict::unsure;
  if (read == ShapeRead::absent) return is_tensor(value) ? Verdict::unsure : passes_if(!leaf.strict);
  if (!leaf.takes_rank(static_cast<int64_t>(shape.size()))) return Verdict::fails;
  if (leaf.dtypes || (leaf.strict && !is_tensor(value))) {
    const py::object dtype = dtype_of(value);
    if (!dtype || (leaf.dtypes && !takes_dtype(leaf, dtype))) return Verdict::fails;
  }
  return sizes_.match(leaf, shape.begin(), shape.size(), *port_);
}

}  // namespace neuraltypes
