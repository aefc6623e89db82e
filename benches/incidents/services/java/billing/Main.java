package billing;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.net.InetSocketAddress;
import java.nio.charset.StandardCharsets;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.LongAdder;

/** A billing service on the JDK's HTTP server. */
public final class Main {
    static final LongAdder EXCEPTION_COUNT = new LongAdder();

    private final LongAdder requestCount = new LongAdder();
    private final LongAdder latencyNanos = new LongAdder();
    private final Settings settings = new Settings();
    private final TaxTable taxTable = new TaxTable(settings);
    private final CatalogService catalog = new CatalogService(settings, taxTable);
    private final InvoiceService invoices = new InvoiceService(settings);
    private final AccountBook accounts = new AccountBook(settings);

    private interface Endpoint {
        String handle(HttpExchange exchange) throws Exception;
    }

    public static void main(String[] arguments) throws IOException {
        System.setProperty("sun.net.httpserver.nodelay", "true");
        new Main().start();
    }

    private void start() throws IOException {
        var server = HttpServer.create(new InetSocketAddress("127.0.0.1", settings.getInt("port", 0)), 512);
        addRoute(server, "/products/", exchange -> catalog.describeProduct(parseId(exchange)));
        addRoute(server, "/search", exchange -> catalog.search(exchange.getRequestURI().getQuery().substring(2)));
        addRoute(server, "/carts/", exchange -> invoices.createInvoice(parseId(exchange)));
        addRoute(server, "/accounts/", exchange -> Long.toString(accounts.transfer(parseId(exchange), 5)));
        addRoute(server, "/admin/metrics", exchange -> formatMetrics());
        addRoute(server, "/admin/collect", exchange -> {
            System.gc();
            return Long.toString(ManagementFactory.getMemoryMXBean().getHeapMemoryUsage().getUsed());
        });
        addRoute(server, "/admin/settings", exchange -> {
            settings.replace(exchange.getRequestURI().getQuery());
            return "{}";
        });
        server.setExecutor(Executors.newFixedThreadPool(48));
        server.start();
        var scheduler = Executors.newScheduledThreadPool(3);
        scheduler.scheduleWithFixedDelay(accounts::reconcile, 0, 400, TimeUnit.MILLISECONDS);
        scheduler.scheduleWithFixedDelay(taxTable::refresh, 0, 150, TimeUnit.MILLISECONDS);
    }

    private void addRoute(HttpServer server, String prefix, Endpoint endpoint) {
        server.createContext(prefix, exchange -> {
            long start = System.nanoTime();
            try (exchange) {
                byte[] body = endpoint.handle(exchange).getBytes(StandardCharsets.UTF_8);
                exchange.sendResponseHeaders(200, body.length);
                exchange.getResponseBody().write(body);
            } catch (Exception exception) {
                exception.printStackTrace();
            }
            requestCount.increment();
            latencyNanos.add(System.nanoTime() - start);
        });
    }

    private static int parseId(HttpExchange exchange) {
        return Integer.parseInt(exchange.getRequestURI().getPath().split("/")[2]);
    }

    private String formatMetrics() {
        var threads = (com.sun.management.ThreadMXBean) ManagementFactory.getThreadMXBean();
        long allocatedBytes = java.util.Arrays.stream(threads.getThreadAllocatedBytes(threads.getAllThreadIds())).sum();
        return "{\"requests\":%d,\"latency_ms\":%d,\"exceptions\":%d,\"allocated_bytes\":%d}"
            .formatted(requestCount.sum(), latencyNanos.sum() / 1_000_000, EXCEPTION_COUNT.sum(), allocatedBytes);
    }
}
