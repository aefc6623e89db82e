import java.net.*;
import java.net.http.*;
import java.util.concurrent.*;
import java.util.concurrent.locks.*;

/** Has a thread in each kind of wait. It prints its servers' ports, and ends when its input closes. */
public class Waits {
    interface Task { void run() throws Exception; }

    static void startThread(String name, Task task) {
        var thread = new Thread(() -> { try { task.run(); } catch (Exception error) { error.printStackTrace(); } }, name);
        thread.setDaemon(true);
        thread.start();
    }

    static void sleepForever() throws Exception { Thread.sleep(Long.MAX_VALUE); }
    static void holdMonitor(Object monitor, CountDownLatch held) throws Exception { synchronized (monitor) { held.countDown(); sleepForever(); } }
    static void enterMonitor(Object monitor) { synchronized (monitor) { System.out.println("entered"); } }
    static void waitForEvent(Object monitor) throws Exception { synchronized (monitor) { monitor.wait(); } }
    static void lockBoth(Lock first, Lock second, CyclicBarrier barrier) throws Exception { first.lock(); barrier.await(); second.lock(); }
    static void acquirePermit() throws Exception { new Semaphore(0).acquire(); }
    static void acquirePermitVirtually() { new Semaphore(0).acquireUninterruptibly(); }
    static void getResult() throws Exception { new CompletableFuture<>().get(); }
    static void readResponse(Socket socket) throws Exception { socket.getInputStream().read(); }
    static void readRequest(Socket socket) throws Exception { socket.getInputStream().read(); }
    static void updateLedger(Lock lock) throws Exception { lock.lock(); try { Thread.sleep(20); } finally { lock.unlock(); } }

    /** Answers each HTTP request of each connection after 50 ms. */
    static int startSlowServer() throws Exception {
        var server = new ServerSocket(0, 50, InetAddress.getLoopbackAddress());
        startThread("acceptor", () -> { while (true) serveConnection(server.accept()); });
        return server.getLocalPort();
    }

    static void serveConnection(Socket socket) {
        startThread("handler", () -> {
            var reader = new java.io.BufferedReader(new java.io.InputStreamReader(socket.getInputStream()));
            for (String line; (line = reader.readLine()) != null;) {
                if (!line.isEmpty()) continue;
                Thread.sleep(50);
                socket.getOutputStream().write("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n".getBytes());
            }
        });
    }

    public static void main(String[] arguments) throws Exception {
        var monitor = new Object();
        var held = new CountDownLatch(1);
        startThread("holder", () -> holdMonitor(monitor, held));
        held.await();
        startThread("contender", () -> enterMonitor(monitor));
        startThread("listener", () -> waitForEvent(new Object()));
        Lock left = new ReentrantLock(), right = new ReentrantLock(), ledger = new ReentrantLock(true);
        var barrier = new CyclicBarrier(2);
        startThread("left", () -> lockBoth(left, right, barrier));
        startThread("right", () -> lockBoth(right, left, barrier));
        startThread("permit", Waits::acquirePermit);
        if (Runtime.version().feature() >= 21) {
            Thread.class.getMethod("startVirtualThread", Runnable.class).invoke(null, (Runnable) Waits::acquirePermitVirtually);
        }
        startThread("future", Waits::getResult);
        var pool = Executors.newScheduledThreadPool(1, task -> new Thread(task, "idle"));
        pool.scheduleAtFixedRate(() -> {}, 0, 30, TimeUnit.MILLISECONDS);
        var silentServer = new ServerSocket(0, 50, InetAddress.getLoopbackAddress());
        var client = new Socket(silentServer.getInetAddress(), silentServer.getLocalPort());
        var accepted = silentServer.accept();
        startThread("client", () -> readResponse(client));
        startThread("server", () -> readRequest(accepted));
        startThread("accept", silentServer::accept);

        int socketPort = startSlowServer(), httpPort = startSlowServer();
        var httpClient = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
        var request = HttpRequest.newBuilder(URI.create("http://127.0.0.1:" + httpPort)).build();
        httpClient.send(request, HttpResponse.BodyHandlers.discarding());
        startThread("http", () -> { while (true) { httpClient.send(request, HttpResponse.BodyHandlers.discarding()); Thread.sleep(20); } });
        for (int index = 0; index < 2; index++) {
            startThread("ledger", () -> { while (true) updateLedger(ledger); });
            startThread("socket", () -> {
                try (var socket = new Socket("127.0.0.1", socketPort)) {
                    while (true) { socket.getOutputStream().write('\n'); socket.getInputStream().read(new byte[100]); Thread.sleep(20); }
                }
            });
        }
        System.out.println("ready " + silentServer.getLocalPort() + " " + socketPort + " " + httpPort);
        System.in.readAllBytes();
        System.exit(0);
    }
}
