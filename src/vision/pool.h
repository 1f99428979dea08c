#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace ingot::vision {

/// Lends objects that are slow to make. Safe from many threads. It must outlive its loans.
template <class T>
class Pool {
 public:
  /// With `most` on loan, `borrow` waits. Of those returned, it keeps `most_idle`.
  Pool(size_t most, size_t most_idle, std::function<std::unique_ptr<T>()> make)
      : available_(most), most_idle_(most_idle), make_(std::move(make)) {}

  std::shared_ptr<T> borrow() {
    std::unique_lock lock(mutex_);
    returned_.wait(lock, [&] { return available_ > 0; });
    --available_;
    const auto loan = std::make_shared<Loan>(*this);
    if (!idle_.empty()) {
      loan->object = std::move(idle_.back());
      idle_.pop_back();
    }
    lock.unlock();
    if (!loan->object) loan->object = make_();
    return {loan, loan->object.get()};
  }

 private:
  struct Loan {
    explicit Loan(Pool& lender) : pool(lender) {}
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan() {
      const std::scoped_lock lock(pool.mutex_);
      if (object && pool.idle_.size() < pool.most_idle_) pool.idle_.push_back(std::move(object));
      ++pool.available_;
      pool.returned_.notify_one();
    }

    Pool& pool;
    std::unique_ptr<T> object;
  };

  std::mutex mutex_;
  std::condition_variable returned_;
  size_t available_;
  size_t most_idle_;
  std::function<std::unique_ptr<T>()> make_;
  std::vector<std::unique_ptr<T>> idle_;
};

}  // namespace ingot::vision
