package billing;

import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.locks.LockSupport;

final class TaxTable {
    private final Settings settings;
    private final Map<Integer, Double> rates = new HashMap<>();

    TaxTable(Settings settings) {
        this.settings = settings;
    }

    synchronized double getRate(int region) {
        return rates.getOrDefault(region, 0.2);
    }

    synchronized void refresh() {
        for (int region = 0; region < 50; region++) {
            rates.put(region, 0.1 + region / 500.0);
        }
        LockSupport.parkNanos(settings.getInt("tax_propagation_ms", 0) * 1_000_000L);
    }
}
