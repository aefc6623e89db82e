// A media daemon with a thread for each HTTP connection.
#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

namespace media {
using namespace std::chrono;

class Settings {
public:
    void replace(const std::string& query) {
        std::lock_guard guard(mutex_);
        overrides_.clear();
        std::istringstream stream(query);
        for (std::string key, value; std::getline(stream, key, '=') && std::getline(stream, value, '&');) {
            overrides_[key] = std::stoi(value);
        }
    }

    int get_int(const std::string& key, int fallback) {
        std::lock_guard guard(mutex_);
        auto entry = overrides_.find(key);
        return entry == overrides_.end() ? fallback : entry->second;
    }

private:
    std::mutex mutex_;
    std::map<std::string, int> overrides_;
};

Settings settings;

class Thumbnailer {
public:
    std::string render(int id);

private:
    static constexpr int WIDTH = 128;
    void sharpen(std::vector<float>& pixels);
    void store_preview(int id);

    std::mutex mutex_;
    std::map<int, std::string> cache_;
    std::vector<uint32_t*> previews_;
};

std::string Thumbnailer::render(int id) {
    std::minstd_rand random(id + 1);
    std::vector<float> pixels(WIDTH * WIDTH);
    std::generate(pixels.begin(), pixels.end(), [&] { return random() % 256; });
    sharpen(pixels);
    store_preview(id);
    std::lock_guard guard(mutex_);
    return cache_[id % 2000] = std::string(pixels.begin(), pixels.begin() + 512);
}

void Thumbnailer::sharpen(std::vector<float>& pixels) {
    float* data = pixels.data();
    for (int remaining = settings.get_int("filter_passes", 2); remaining > 0; remaining--) {
        for (int index = WIDTH; index < WIDTH * (WIDTH - 1); index++) {
            data[index] = (data[index - 1] + data[index + 1] + data[index - WIDTH] + data[index + WIDTH]) / 4;
        }
    }
}

void Thumbnailer::store_preview(int id) {
    size_t pixel_count = settings.get_int("preview_kib", 0) * 256;
    if (pixel_count == 0) return;
    auto* preview = new uint32_t[pixel_count];
    for (size_t index = 0; index < pixel_count; index++) preview[index] = id * index;
    std::lock_guard guard(mutex_);
    previews_.push_back(preview);
}

class Quotas {
public:
    long charge(int account_id);
    void reconcile();

private:
    std::mutex usage_mutex_, journal_mutex_;
    std::map<int, long> usage_;
    std::vector<int> journal_;
};

long Quotas::charge(int account_id) {
    std::lock_guard usage_guard(usage_mutex_);
    std::lock_guard journal_guard(journal_mutex_);
    journal_.push_back(account_id);
    return ++usage_[account_id];
}

void Quotas::reconcile() {
    std::lock_guard journal_guard(journal_mutex_);
    if (int window = settings.get_int("settlement_window_ms", 0)) {
        std::this_thread::sleep_for(milliseconds(window));
        std::lock_guard usage_guard(usage_mutex_);
        for (int account_id : journal_) usage_.erase(account_id);
    }
    journal_.clear();
}

class Server {
public:
    int run(int port);

private:
    void serve_connection(int connection);
    std::string dispatch(const std::string& target);
    std::string rank_tags(const std::string& query);
    void rotate_volume();

    Thumbnailer thumbnailer_;
    Quotas quotas_;
    long volume_generation_ = 0;
    std::map<int, long*> volumes_{{0, &volume_generation_}};
    std::atomic<long> request_count_, latency_micros_;
};

std::string Server::rank_tags(const std::string& query) {
    std::vector<std::string> tags;
    for (int index = 0; index < 2000; index++) tags.push_back(std::to_string(index * 7919 % 2003) + query);
    std::sort(tags.begin(), tags.end());
    return tags.front();
}

void Server::rotate_volume() {
    ++*volumes_[settings.get_int("active_volume", 0)];
}

std::string Server::dispatch(const std::string& target) {
    auto parse_id = [&] { return std::stoi(target.substr(target.find('/', 1) + 1)); };
    auto query_start = target.find('?');
    std::string query = query_start == std::string::npos ? "" : target.substr(query_start + 1);
    if (target.starts_with("/products/") || target.starts_with("/carts/")) return thumbnailer_.render(parse_id());
    if (target.starts_with("/accounts/")) return std::to_string(quotas_.charge(parse_id()));
    if (target.starts_with("/search")) return rank_tags(query);
    if (target.starts_with("/admin/settings")) settings.replace(query);
    return "{\"requests\":" + std::to_string(request_count_) +
           ",\"latency_ms\":" + std::to_string(latency_micros_ / 1000) + "}";
}

void Server::serve_connection(int connection) {
    char buffer[4096];
    for (ssize_t length; (length = read(connection, buffer, sizeof buffer)) > 0;) {
        auto start = steady_clock::now();
        std::string method, target;
        std::istringstream(std::string(buffer, length)) >> method >> target;
        std::string body = dispatch(target);
        std::string response = "HTTP/1.1 200 OK\r\nContent-Length: " + std::to_string(body.size()) + "\r\n\r\n" + body;
        send(connection, response.data(), response.size(), MSG_NOSIGNAL);
        request_count_++;
        latency_micros_ += duration_cast<microseconds>(steady_clock::now() - start).count();
    }
    close(connection);
}

int Server::run(int port) {
    int listener = socket(AF_INET, SOCK_STREAM, 0), is_enabled = 1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &is_enabled, sizeof is_enabled);
    sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
    if (bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0 || listen(listener, 512) != 0) {
        perror("cannot listen on PORT");
        return 1;
    }
    std::thread([this] {
        for (;; std::this_thread::sleep_for(400ms)) {
            quotas_.reconcile();
            rotate_volume();
        }
    }).detach();
    for (int connection; (connection = accept(listener, nullptr, nullptr)) >= 0;) {
        std::thread(&Server::serve_connection, this, connection).detach();
    }
    return 1;
}
}  // namespace media

int main() {
    static media::Server server;
    return server.run(std::stoi(getenv("PORT")));
}
