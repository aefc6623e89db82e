package billing;

import java.util.Arrays;
import java.util.Locale;
import java.util.Map;
import java.util.stream.Collectors;

/** Runtime overrides, with the environment as the fallback. */
final class Settings {
    private volatile Map<String, String> overrides = Map.of();

    void replace(String query) {
        overrides = Arrays.stream((query == null ? "" : query).split("&"))
            .map(pair -> pair.split("=", 2))
            .filter(pair -> pair.length == 2)
            .collect(Collectors.toMap(pair -> pair[0], pair -> pair[1]));
    }

    String getString(String key) {
        return overrides.getOrDefault(key, System.getenv(key.toUpperCase(Locale.ROOT)));
    }

    int getInt(String key, int fallback) {
        String value = getString(key);
        return value == null ? fallback : Integer.parseInt(value);
    }
}
