package billing;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.locks.LockSupport;

final class AccountBook {
    private final Settings settings;
    private final Map<Integer, Long> balances = new HashMap<>();
    private final List<Integer> journal = new ArrayList<>();

    AccountBook(Settings settings) {
        this.settings = settings;
    }

    long transfer(int accountId, long amount) {
        synchronized (balances) {
            long balance = balances.merge(accountId, amount, Long::sum);
            synchronized (journal) {
                journal.add(accountId);
            }
            return balance;
        }
    }

    void reconcile() {
        synchronized (journal) {
            int window = settings.getInt("settlement_window_ms", 0);
            if (window > 0) {
                LockSupport.parkNanos(window * 1_000_000L);
                synchronized (balances) {
                    journal.forEach(balances::remove);
                }
            }
            journal.clear();
        }
    }
}
