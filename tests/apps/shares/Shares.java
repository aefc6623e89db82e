import java.lang.management.ManagementFactory;
import java.net.*;
import java.nio.channels.Selector;
import java.util.Random;
import java.util.concurrent.atomic.AtomicLongArray;
import java.util.zip.Deflater;

/**
 * Divides its CPU time between managed code and zlib, beside threads that block in native code. It
 * prints the cumulative CPU nanoseconds of `price` and `compress` every 100 ms.
 */
public class Shares {
    static final AtomicLongArray cpuTimes = new AtomicLongArray(2);
    static final byte[] input = new byte[100_000];
    static volatile long sink;

    interface Task { void run() throws Exception; }

    static void price() {
        long total = sink;
        for (int index = 0; index < 2_000_000; index++) total = total * 31 + (total >> 7) + index;
        sink = total;
    }

    static void compress(Deflater deflater, byte[] output) {
        deflater.reset();
        deflater.setInput(input);
        deflater.finish();
        while (!deflater.finished()) deflater.deflate(output);
    }

    static void measure(int index, Runnable task) {
        var threads = ManagementFactory.getThreadMXBean();
        long start = threads.getCurrentThreadCpuTime();
        task.run();
        cpuTimes.addAndGet(index, threads.getCurrentThreadCpuTime() - start);
    }

    static void repeat(Task task) {
        var thread = new Thread(() -> { try { while (true) task.run(); } catch (Exception error) { error.printStackTrace(); } });
        thread.setDaemon(true);
        thread.start();
    }

    public static void main(String[] arguments) throws Exception {
        var random = new Random(1);
        for (int index = 0; index < input.length; index++) input[index] = (byte) ('a' + random.nextInt(8));
        for (int index = 0; index < 10; index++) {
            repeat(new ServerSocket(0, 1, InetAddress.getLoopbackAddress())::accept);
            repeat(Selector.open()::select);
        }
        // With an argument, one thread alternates between both methods and a wait in native code.
        var deflater = new Deflater();
        var output = new byte[input.length];
        var selector = Selector.open();
        Task managed = () -> measure(0, Shares::price), zlib = () -> measure(1, () -> compress(deflater, output));
        if (arguments.length > 0) {
            repeat(() -> { managed.run(); zlib.run(); selector.select(1 + random.nextInt(10)); });
        } else {
            repeat(() -> { managed.run(); Thread.sleep(10); });
            repeat(() -> { zlib.run(); selector.select(10); });
        }
        System.out.println("ready");
        repeat(() -> { Thread.sleep(100); System.out.println(cpuTimes.get(0) + " " + cpuTimes.get(1)); });
        System.in.readAllBytes();
    }
}
