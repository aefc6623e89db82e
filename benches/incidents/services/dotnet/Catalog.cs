using System.Globalization;
using System.Text.RegularExpressions;
using Microsoft.Extensions.Caching.Memory;
using Orders.Platform;

namespace Orders.Catalog;

public record Product(int Id, string Name, string Description, decimal Price);
public record ProductView(Product Product, decimal Price, int Stock, int LeadDays, IReadOnlyList<Product> Related);
public record StockLevel(int Quantity);

public class ProductRepository
{
    static readonly string[] Words = "oak steel linen lamp chair table shelf rug blue green small large".Split(' ');

    public IReadOnlyList<Product> All { get; } = Enumerable.Range(0, 3000).Select(CreateProduct).ToList();

    static Product CreateProduct(int id)
    {
        var random = new Random(id);
        return new Product(id, string.Join(' ', random.GetItems(Words, 3)),
            string.Join(' ', random.GetItems(Words, 30)), random.Next(500, 50000) / 100m);
    }

    public Product Find(int id) => All[id % All.Count];
}

public class InventoryClient(HttpClient http, Settings settings)
{
    public async Task<int> GetStockAsync(int id)
    {
        var url = $"http://{settings.GetString("inventory_address")}/stock/{id}?client={settings.GetString("host_name")}";
        return (await http.GetFromJsonAsync<StockLevel>(url))!.Quantity;
    }
}

public class DiscountEngine(Settings settings)
{
    readonly Regex[] patterns = Enumerable.Range(0, 16)
        .Select(index => new Regex($@"(oak|steel|linen) \w+ \w+ (set|pack){index}")).ToArray();

    public decimal ApplyPromotions(Product product)
    {
        var price = product.Price;
        var promotionCount = settings.GetInt("active_promotions", 8);
        for (var index = 0; index < promotionCount; index++)
        {
            if (patterns[index % patterns.Length].IsMatch(product.Description)) price *= 0.95m;
        }
        return price;
    }
}

public class SupplierFeed(Settings settings)
{
    public async Task<int> GetLeadDaysAsync(int id)
    {
        var leadDays = 30;
        var legacyOfferCount = settings.GetInt("legacy_offers");
        for (var offer = 0; offer < legacyOfferCount + 3; offer++)
        {
            var isLegacy = offer < legacyOfferCount || (offer == 0 && id % 50 == 0);
            try
            {
                leadDays = Math.Min(leadDays, await ReadOfferAsync(isLegacy ? "2-3 days" : $"{id % 9 + offer}"));
            }
            catch (FormatException)
            {
                // An offer without a numeric lead time is ignored.
            }
        }
        return leadDays;
    }

    async Task<int> ReadOfferAsync(string field)
    {
        await Task.CompletedTask;
        return ParseLeadTime(field);
    }

    static int ParseLeadTime(string field)
    {
        var days = 0;
        foreach (var character in field)
        {
            if (!char.IsAsciiDigit(character)) throw new FormatException($"Lead time '{field}' is not a number.");
            days = days * 10 + (character - '0');
        }
        return days;
    }
}

public class ExchangeRates(Settings settings)
{
    public static event EventHandler? Changed;

    readonly SemaphoreSlim semaphore = new(1);
    readonly Dictionary<string, decimal> feed = new() { ["EUR"] = 1m, ["USD"] = 1.1m, ["GBP"] = 0.85m };
    Dictionary<string, decimal> rates = new() { ["EUR"] = 1m };

    public void Reload()
    {
        var reloaded = new Dictionary<string, decimal>();
        foreach (var currency in settings.GetString("currencies", "EUR,USD").Split(','))
        {
            reloaded[currency] = feed[currency];
        }
        if (reloaded.Count != rates.Count) Changed?.Invoke(this, EventArgs.Empty);
        rates = reloaded;
    }

    public async Task<decimal> ConvertAsync(decimal amount)
    {
        await semaphore.WaitAsync();
        try
        {
            var quoteInterval = settings.GetInt("quote_interval_ms");
            if (quoteInterval > 0) await Task.Delay(quoteInterval);
            return Math.Round(amount * rates["EUR"], 2);
        }
        finally
        {
            semaphore.Release();
        }
    }
}

public sealed class PriceWatcher
{
    readonly byte[][] history;

    public PriceWatcher(int historyKib)
    {
        history = new byte[historyKib][];
        for (var index = 0; index < history.Length; index++) history[index] = new byte[1000];
        ExchangeRates.Changed += OnRatesChanged;
    }

    void OnRatesChanged(object? sender, EventArgs arguments) => Array.ForEach(history, Array.Clear);
}

public class ProductService(ProductRepository repository, InventoryClient inventory, DiscountEngine discounts,
    SupplierFeed suppliers, ExchangeRates rates, IMemoryCache cache, Settings settings)
{
    public async Task<ProductView> GetViewAsync(int id)
    {
        var product = repository.Find(id);
        var stock = await inventory.GetStockAsync(id);
        var price = await rates.ConvertAsync(discounts.ApplyPromotions(product));
        if (settings.GetInt("price_history_kib") is > 0 and var historyKib) _ = new PriceWatcher(historyKib);
        return new ProductView(product, price, stock, await suppliers.GetLeadDaysAsync(id), ListRelated(product));
    }

    List<Product> ListRelated(Product product) => cache.GetOrCreate(product.Id, entry =>
    {
        entry.SetSize(1).SetSlidingExpiration(TimeSpan.FromMinutes(2));
        return repository.All.Where(other => other.Name == product.Name).Take(5).ToList();
    })!;
}

public class SearchService(ProductRepository repository, Settings settings)
{
    public string Search(string query) => FormatRows(repository.All
        .Where(product => product.Name.Contains(query, StringComparison.OrdinalIgnoreCase))
        .OrderBy(product => product.Price)
        .Take(settings.GetInt("search_page_size", 10))
        .ToList());

    static string FormatRows(List<Product> products)
    {
        var csv = "id,name,description,price\n";
        foreach (var product in products)
        {
            csv += $"{product.Id},{product.Name},{product.Description},";
            csv += product.Price.ToString(CultureInfo.InvariantCulture) + "\n";
        }
        return csv;
    }
}
