// The walk at a tensor or array, where its `Head` is not enough.
#include "records.h"
#include "walk.h"

namespace neuraltypes {
namespace {

bool takes_dtype(const Leaf& leaf, const py::object& dtype) {
  if (leaf.passed_dtypes.has(dtype.ptr())) return true;
  if (!dtype || !checked(PySequence_Contains(leaf.dtypes, dtype.ptr()))) return false;
  leaf.passed_dtypes.add(dtype.ptr());
  return true;
}

bool takes_dtype(const Node& node, PyObject* tensor, int32_t code) {
  if (!node.array.dtypes || node.head.knows_dtype(code)) return true;
  if (!takes_dtype(node.array, dtype_of(tensor))) return false;
  node.head.dtype_codes |= Head::bit_for(code);
  return true;
}

}  // namespace

// `level` counts the lists around `value` that belong to the leaf.
Verdict Walk::leaf(const Node& node, PyObject* value, int depth, int level) {
  const Leaf& array = node.array;
  if (is_exact_tensor(value) && level == array.depth && array.takes_exact_tensor) return tensor(node, value);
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
  if (tensorial) return tensor(node, value);
  return array.has_shape ? public_shape(array, value) : Verdict::passes;
}

Verdict Walk::tensor(const Node& node, PyObject* value) {
  const Leaf& leaf = node.array;
  const DirectTensor direct(value);
  // A lookup, or a dtype that is new, runs Python code, and then nothing may be borrowed from the tensor.
  const bool borrows = direct && !leaf.has_lookups && node.head.knows_dtype(direct.dtype());
  if (leaf.has_shape) {
    if (borrows && !leaf.takes_rank(direct.rank())) return Verdict::fails;
    const Verdict verdict =
        borrows ? sizes_.match(leaf, direct.sizes(), static_cast<size_t>(direct.rank()), port_name_)
                : copied_shape(node, value);
    if (verdict != Verdict::passes) return verdict;
  }
  const int64_t stamp = !plan_.output_tags ? 0 : borrows ? direct.stamp() : stamp_of(value);
  return on_outputs_ ? keep_output(node.head, value, stamp) : input_tag(node.head, value, stamp);
}

Verdict Walk::copied_shape(const Node& node, PyObject* value) {
  const DirectTensor direct(value);
  if (!direct) return public_shape(node.array, value);
  const int64_t rank = direct.rank();
  const int64_t* sizes = direct.sizes();
  Shape shape;
  for (int64_t axis = 0; axis < rank; ++axis) shape.push_back(sizes[axis]);
  if (!node.array.takes_rank(rank) || !takes_dtype(node, value, direct.dtype())) return Verdict::fails;
  return sizes_.match(node.array, shape.begin(), shape.size(), port_name_);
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
  return sizes_.match(leaf, shape.begin(), shape.size(), port_name_);
}

}  // namespace neuraltypes
