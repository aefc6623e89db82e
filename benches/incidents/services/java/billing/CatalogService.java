package billing;

import java.io.IOException;
import java.net.URI;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.ReentrantLock;
import java.util.stream.Collectors;
import java.util.stream.IntStream;

final class CatalogService {
    record Product(int id, String name, String description, int cents) {}

    private static final String[] WORDS = "oak steel linen lamp chair table shelf rug blue green small large".split(" ");

    private final Settings settings;
    private final TaxTable taxTable;
    private final List<Product> products = IntStream.range(0, 3000).mapToObj(CatalogService::createProduct).toList();
    private final Map<Integer, List<Product>> relatedCache = new ConcurrentHashMap<>();
    private final Map<Long, byte[][]> viewHistory = new ConcurrentHashMap<>();
    private final AtomicLong nextViewId = new AtomicLong();
    private final ReentrantLock meterLock = new ReentrantLock();
    private long meteredViewCount;

    CatalogService(Settings settings, TaxTable taxTable) {
        this.settings = settings;
        this.taxTable = taxTable;
    }

    private static Product createProduct(int id) {
        var random = new Random(id * 7919L);
        return new Product(id, pickWords(random, 3), pickWords(random, 30), random.nextInt(500, 50000));
    }

    private static String pickWords(Random random, int count) {
        return random.ints(count, 0, WORDS.length).mapToObj(index -> WORDS[index]).collect(Collectors.joining(" "));
    }

    String describeProduct(int id) throws IOException, InterruptedException {
        Product product = products.get(id % products.size());
        var related = relatedCache.computeIfAbsent(product.id(),
            key -> products.stream().filter(other -> other.name().equals(product.name())).limit(5).toList());
        recordUsage();
        rememberView();
        return "%s %.2f %s %d %d %s".formatted(product, product.cents() * (1 + taxTable.getRate(id % 50)),
            fetchStock(id), getLeadDays(id), scoreSimilarity(product), related);
    }

    private String fetchStock(int id) throws IOException {
        var uri = URI.create("http://%s/stock/%d?client=%s"
            .formatted(settings.getString("inventory_address"), id, settings.getString("host_name")));
        try (var body = uri.toURL().openStream()) {
            return new String(body.readAllBytes());
        }
    }

    private int scoreSimilarity(Product product) {
        String text = product.description();
        int[] row = new int[text.length() + 1];
        int bestScore = 0;
        int candidateCount = settings.getInt("similarity_candidates", 2);
        for (int candidate = 1; candidate <= candidateCount; candidate++) {
            String other = products.get((product.id() + candidate) % products.size()).description();
            java.util.Arrays.fill(row, 0);
            for (int otherIndex = 0; otherIndex < other.length(); otherIndex++) {
                int diagonal = 0;
                for (int index = 1; index < row.length; index++) {
                    int above = row[index];
                    boolean isEqual = text.charAt(index - 1) == other.charAt(otherIndex);
                    row[index] = isEqual ? diagonal + 1 : Math.max(above, row[index - 1]);
                    diagonal = above;
                }
            }
            bestScore = Math.max(bestScore, row[row.length - 1]);
        }
        return bestScore;
    }

    private int getLeadDays(int id) {
        int leadDays = 30;
        int legacyOfferCount = settings.getInt("legacy_offers", 0);
        for (int offer = 0; offer < legacyOfferCount + 3; offer++) {
            boolean isLegacy = offer < legacyOfferCount || (offer == 0 && id % 50 == 0);
            try {
                leadDays = Math.min(leadDays, parseLeadTime(isLegacy ? "2-3 days" : Integer.toString(id % 9)));
            } catch (NumberFormatException exception) {
                Main.EXCEPTION_COUNT.increment();
            }
        }
        return leadDays;
    }

    private static int parseLeadTime(String field) {
        return Integer.parseInt(field.strip());
    }

    private void recordUsage() throws InterruptedException {
        meterLock.lock();
        try {
            meteredViewCount++;
            int commitDelay = settings.getInt("audit_commit_delay_ms", 0);
            if (commitDelay > 0) {
                Thread.sleep(commitDelay);
            }
        } finally {
            meterLock.unlock();
        }
    }

    private void rememberView() {
        int historyKib = settings.getInt("price_history_kib", 0);
        if (historyKib > 0) {
            viewHistory.put(nextViewId.incrementAndGet(), new byte[historyKib][1000]);
        }
    }

    String search(String query) {
        return formatRows(products.stream()
            .filter(product -> product.name().contains(query))
            .sorted(Comparator.comparingInt(Product::cents))
            .limit(settings.getInt("search_page_size", 10))
            .toList());
    }

    private static String formatRows(List<Product> rows) {
        String csv = "id,name,description,price\n";
        for (Product product : rows) {
            csv += product.id() + "," + product.name() + ",";
            csv += product.description() + ",";
            csv += product.cents() + "\n";
        }
        return csv;
    }
}
