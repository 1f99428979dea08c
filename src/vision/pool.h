#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace ingot::vision {

/// Lends objects that are slow to make. Safe from many threads. A loan may outlive the pool.
template <class T>
class Pool {
 public:
  /// With `most` on loan, `borrow` waits. Of those returned, it keeps `most_idle`.
  Pool(size_t most, size_t most_idle, std::function<std::unique_ptr<T>()> make)
      : shelf_(std::make_shared<Shelf>(most, most_idle)), make_(std::move(make)) {}

  std::shared_ptr<T> borrow() const {
    std::unique_lock lock(shelf_->mutex);
    shelf_->returned.wait(lock, [&] { return shelf_->available > 0; });
    const auto loan = std::make_shared<Loan>(shelf_);
    --shelf_->available;
    if (!shelf_->idle.empty()) {
      loan->object = std::move(shelf_->idle.back());
      shelf_->idle.pop_back();
    }
    lock.unlock();
    if (!loan->object) loan->object = make_();
    return {loan, loan->object.get()};
  }

 private:
  struct Shelf {
    Shelf(size_t most, size_t idle_limit) : available(most), most_idle(idle_limit) {}

    size_t available;
    size_t most_idle;
    std::mutex mutex;
    std::condition_variable returned;
    std::vector<std::unique_ptr<T>> idle;
  };

  struct Loan {
    explicit Loan(const std::shared_ptr<Shelf>& lender) : home(lender) {}
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan() {
      const std::shared_ptr<Shelf> shelf = home.lock();
      if (!shelf) return;
      const std::scoped_lock lock(shelf->mutex);
      if (object && shelf->idle.size() < shelf->most_idle) shelf->idle.push_back(std::move(object));
      ++shelf->available;
      shelf->returned.notify_one();
    }

    std::weak_ptr<Shelf> home;
    std::unique_ptr<T> object;
  };

  std::shared_ptr<Shelf> shelf_;
  std::function<std::unique_ptr<T>()> make_;
};

}  // namespace ingot::vision
