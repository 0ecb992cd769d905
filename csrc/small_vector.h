// A vector whose first N items live inside it, so that an ordinary call allocates nothing.
#pragma once

#include <cstddef>
#include <memory>
#include <type_traits>
#include <utility>

#include "branches.h"

namespace neuraltypes {

template <typename T, size_t N>
class SmallVector {
 public:
  SmallVector() {}
  SmallVector(const SmallVector&) = delete;
  SmallVector& operator=(const SmallVector&) = delete;
  [[gnu::always_inline]] ~SmallVector() {
    if (RARELY(begin_ != first_) || (!std::is_trivially_destructible_v<T> && RARELY(end_ != begin_)))
      release();
  }

  size_t size() const { return static_cast<size_t>(end_ - begin_); }
  T* begin() const { return begin_; }
  T* end() const { return end_; }
  T& operator[](size_t index) const { return begin_[index]; }

  [[gnu::always_inline]] void push_back(T item) {
    if (RARELY(end_ == limit_)) grow();
    new (end_++) T(std::move(item));
  }

  void truncate(size_t count) {
    while (size() > count) (--end_)->~T();
  }

 private:
  [[gnu::noinline]] void grow() {
    const size_t count = size();
    T* larger = std::allocator<T>().allocate(4 * count);
    std::uninitialized_move(begin_, end_, larger);
    release();
    begin_ = larger;
    end_ = larger + count;
    limit_ = larger + 4 * count;
  }

  [[gnu::noinline]] void release() {
    std::destroy(begin_, end_);
    if (begin_ != first_) std::allocator<T>().deallocate(begin_, static_cast<size_t>(limit_ - begin_));
  }

  T* begin_ = first_;
  T* end_ = first_;
  T* limit_ = first_ + N;
  union {  // A union's member is neither constructed nor destroyed. It comes last, to share their cache line.
    T first_[N];
  };
};

}  // namespace neuraltypes
