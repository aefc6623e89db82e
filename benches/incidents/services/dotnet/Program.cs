// An ASP.NET Core MVC order service.
using Orders.Accounts;
using Orders.Catalog;
using Orders.Checkout;
using Orders.Platform;

var builder = WebApplication.CreateBuilder(args);
builder.Logging.SetMinimumLevel(LogLevel.Warning);
builder.WebHost.UseUrls($"http://127.0.0.1:{builder.Configuration["PORT"]}");
builder.Services.AddControllers();
builder.Services.AddMemoryCache(options => options.SizeLimit = 2000);
builder.Services.AddHttpClient<InventoryClient>();
builder.Services.AddHttpClient<CarrierClient>();
builder.Services
    .AddSingleton<Settings>()
    .AddSingleton<RequestMetrics>()
    .AddSingleton<AuditLog>()
    .AddSingleton<TokenValidator>()
    .AddSingleton<ProductRepository>()
    .AddSingleton<DiscountEngine>()
    .AddSingleton<SupplierFeed>()
    .AddSingleton<ExchangeRates>()
    .AddSingleton<LabelRenderer>()
    .AddSingleton<AddressValidator>()
    .AddSingleton<Outbox>()
    .AddSingleton<Wallets>()
    .AddScoped<ProductService>()
    .AddScoped<SearchService>()
    .AddScoped<ShippingCalculator>()
    .AddScoped<CheckoutService>()
    .AddHostedService<Scheduler>();

var app = builder.Build();
app.Use(app.Services.GetRequiredService<RequestMetrics>().MeasureAsync);
app.MapControllers();
app.Run();
