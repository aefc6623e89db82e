// A batch job that indexes log lines. Its argument is the percentage of one core that it uses.
#include <algorithm>
#include <chrono>
#include <ctime>
#include <random>
#include <string>
#include <thread>
#include <vector>

void sort_lines(std::minstd_rand& random) {
    std::vector<std::string> lines(20000);
    std::generate(lines.begin(), lines.end(), [&] { return std::to_string(random()); });
    std::sort(lines.begin(), lines.end());
}

int main(int, char** arguments) {
    const double cpu_share = std::stod(arguments[1]) / 100;
    const auto start = std::chrono::steady_clock::now();
    for (std::minstd_rand random;;) {
        sort_lines(random);
        std::this_thread::sleep_until(start + std::chrono::duration<double>(std::clock() / cpu_share / CLOCKS_PER_SEC));
    }
}
