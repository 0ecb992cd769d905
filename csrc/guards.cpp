#include "guards.h"

namespace neuraltypes {

Guards::Guards(py::object python_guards) : source(std::move(python_guards)) {
  for (py::handle pair : source.attr("cells"))
    cells_.push_back({PyTuple_GET_ITEM(pair.ptr(), 0), PyTuple_GET_ITEM(pair.ptr(), 1)});
  for (py::handle step : source.attr("steps")) {
    steps_.push_back({static_cast<Step::Source>(step.attr("source").cast<int>()), step.attr("operand").ptr(),
                      step.attr("owner").cast<size_t>(), step.attr("by_class").cast<bool>()});
  }
}

bool Guards::test() {
  const uint64_t started = epoch;
  bool watched = true;
  for (py::handle pair : source.attr("subjects")()) {
    watched = watch(PyTuple_GET_ITEM(pair.ptr(), 0), PyTuple_GET_ITEM(pair.ptr(), 1)) && watched;
  }
  held_ = source.attr("still_hold")().cast<bool>();
  tested_ = watched ? started : 0;
  return held_;
}

}  // namespace neuraltypes
