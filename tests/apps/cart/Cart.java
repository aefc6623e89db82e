/** Burns some CPU in one method. It ends when its input closes. */
public class Cart {
    static long total = 1;

    public static void main(String[] arguments) throws Exception {
        Thread worker = new Thread(() -> {
            while (true) {
                burnCpu();
                java.util.concurrent.locks.LockSupport.parkNanos(60_000_000);
            }
        });
        worker.setDaemon(true);
        worker.start();
        System.out.println("ready");
        System.in.readAllBytes();
    }

    static void burnCpu() {
        for (long end = System.nanoTime() + 40_000_000; System.nanoTime() < end; ) {
            for (long i = 0; i < 1_000_000; i++) total = total * 6364136223846793005L + i;
        }
    }
}
