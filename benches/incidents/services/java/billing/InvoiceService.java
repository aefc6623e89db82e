package billing;

import java.io.IOException;
import java.net.Socket;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.HexFormat;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;

final class InvoiceService {
    private final Settings settings;
    private final Queue<Socket> idleConnections = new ConcurrentLinkedQueue<>();
    private final Queue<ByteBuffer> reprintBuffers = new ConcurrentLinkedQueue<>();

    InvoiceService(Settings settings) {
        this.settings = settings;
    }

    String createInvoice(int cartId) throws IOException, NoSuchAlgorithmException {
        byte[] customer = queryCustomer(cartId);
        var digest = MessageDigest.getInstance("SHA-256");
        digest.update(renderLabel(customer));
        return HexFormat.of().formatHex(digest.digest());
    }

    private byte[] queryCustomer(int cartId) throws IOException {
        Socket connection = idleConnections.poll();
        if (connection == null) {
            String[] address = settings.getString("database_address").split(":");
            connection = new Socket(address[0], Integer.parseInt(address[1]));
        }
        String query = settings.getString("host_name") + " " + cartId + "\n";
        connection.getOutputStream().write(query.getBytes(StandardCharsets.US_ASCII));
        byte[] row = connection.getInputStream().readNBytes(3);
        idleConnections.add(connection);
        return row;
    }

    private ByteBuffer renderLabel(byte[] customer) {
        int size = settings.getInt("label_rows", 32) * 1024;
        boolean isReprintable = settings.getInt("label_reprints", 0) > 0;
        ByteBuffer bitmap = isReprintable ? ByteBuffer.allocateDirect(size) : ByteBuffer.allocate(size);
        if (isReprintable) {
            reprintBuffers.add(bitmap);
        }
        return bitmap.put(customer).limit(4096).rewind();
    }
}
