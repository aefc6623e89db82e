// Crashes in the way that the first argument names, once the file `trigger` exists.

import java.io.File;
import java.util.concurrent.CompletableFuture;

public class Crash {
    public static void main(String[] arguments) throws Exception {
        System.out.println("ready");
        while (!new File("trigger").exists()) Thread.sleep(10);
        System.err.println("log line with hunter2");
        switch (arguments[0]) {
            case "throw" -> postInvoice();
            case "wrap" -> CompletableFuture.runAsync(Crash::postInvoice).join();
            default -> writeToNull();
        }
    }

    static void postInvoice() {
        throw new IllegalStateException("the invoice is closed");
    }

    static void writeToNull() throws Exception {
        var field = sun.misc.Unsafe.class.getDeclaredField("theUnsafe");
        field.setAccessible(true);
        ((sun.misc.Unsafe) field.get(null)).putAddress(0, 0);
    }
}
