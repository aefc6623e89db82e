using System.Collections.Concurrent;
using System.IO.Compression;
using System.Net;
using System.Net.Sockets;
using System.Runtime.InteropServices;
using System.Text;
using System.Text.Json;
using Orders.Catalog;
using Orders.Platform;

namespace Orders.Checkout;

public record Receipt(int CartId, decimal Total, bool IsAddressValid, int LabelChecksum);

public class CarrierClient(HttpClient http, Settings settings)
{
    public async Task<int> GetQuoteAsync(int carrier) =>
        (await http.GetStringAsync($"http://{settings.GetString("carrier_address")}/quotes/{carrier}")).Length;
}

public class ShippingCalculator(CarrierClient carriers, Settings settings)
{
    public async Task<int> GetPriceAsync()
    {
        if (settings.GetInt("contract_carriers") is > 0 and var carrierCount) return GetContractPrice(carrierCount);
        return (await Task.WhenAll(Enumerable.Range(0, 3).Select(carriers.GetQuoteAsync))).Min();
    }

    int GetContractPrice(int carrierCount)
    {
        var price = int.MaxValue;
        for (var carrier = 0; carrier < carrierCount; carrier++)
        {
            price = Math.Min(price, carriers.GetQuoteAsync(carrier).Result);
        }
        return price;
    }
}

/// <summary>A client of a line protocol with one connection for each call.</summary>
public class AddressValidator(Settings settings)
{
    public async Task<bool> ValidateAsync(int cartId)
    {
        var endpoint = settings.GetString("postal_address").Split(':');
        var addresses = await Dns.GetHostAddressesAsync(endpoint[0], AddressFamily.InterNetwork);
        using var client = new TcpClient(AddressFamily.InterNetwork);
        using var timeout = new CancellationTokenSource(settings.GetInt("postal_timeout_ms", 2000));
        try
        {
            await client.ConnectAsync(addresses[0], int.Parse(endpoint[1]), timeout.Token);
        }
        catch (OperationCanceledException)
        {
            return false;
        }
        await client.GetStream().WriteAsync(Encoding.ASCII.GetBytes($"{settings.GetString("host_name")} {cartId}\n"));
        return await client.GetStream().ReadAsync(new byte[64]) > 0;
    }
}

public class LabelRenderer(Settings settings)
{
    static readonly byte[] Row = Enumerable.Range(0, 1024).Select(index => (byte)index).ToArray();
    readonly ConcurrentQueue<IntPtr> reprintBuffers = new();

    public int Render(int cartId)
    {
        var rowCount = settings.GetInt("label_rows", 32);
        var bitmap = Marshal.AllocHGlobal(rowCount * Row.Length);
        for (var row = 0; row < rowCount; row++) Marshal.Copy(Row, 0, bitmap + row * Row.Length, Row.Length);
        var checksum = Marshal.ReadInt32(bitmap, cartId % 1000);
        if (settings.GetInt("label_reprints") > 0) reprintBuffers.Enqueue(bitmap);
        else Marshal.FreeHGlobal(bitmap);
        return checksum;
    }
}

public class Outbox(Settings settings)
{
    readonly BlockingCollection<Receipt> pending = new(boundedCapacity: 8);
    long publishedCount;

    public void Publish(Receipt receipt)
    {
        pending.Add(receipt with { Total = Math.Round(receipt.Total, 2) });
        Interlocked.Increment(ref publishedCount);
    }

    public void Dispatch()
    {
        foreach (var receipt in pending.GetConsumingEnumerable())
        {
            if (settings.GetString("outbox_topic", "orders") == "none") return;
            using var stream = new GZipStream(Stream.Null, CompressionLevel.Fastest);
            JsonSerializer.Serialize(stream, receipt);
        }
    }
}

public class CheckoutService(ProductRepository repository, ShippingCalculator shipping, AddressValidator addresses,
    LabelRenderer labels, Outbox outbox)
{
    public async Task<Receipt> PlaceOrderAsync(int cartId)
    {
        var subtotal = Enumerable.Range(cartId, 4).Sum(id => repository.Find(id).Price);
        var isAddressValid = await addresses.ValidateAsync(cartId);
        var receipt = new Receipt(cartId, subtotal + await shipping.GetPriceAsync(), isAddressValid, labels.Render(cartId));
        outbox.Publish(receipt);
        return receipt;
    }
}
