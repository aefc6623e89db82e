// An ASP.NET Core MVC server whose request deserializes, filters and serializes a catalog.
// It prints "ready PORT", and exits when stdin closes.

using System;
using System.Collections.Generic;
using System.Linq;
using System.Text.Json;
using System.Threading.Tasks;
using Microsoft.AspNetCore.Builder;
using Microsoft.AspNetCore.Hosting;
using Microsoft.AspNetCore.Mvc;
using Microsoft.Extensions.DependencyInjection;
using Microsoft.Extensions.Hosting;
using Microsoft.Extensions.Logging;

var builder = WebApplication.CreateBuilder();
builder.Logging.ClearProviders();
builder.WebHost.UseUrls("http://127.0.0.1:0");
builder.Services.AddControllers();
var app = builder.Build();
app.MapControllers();
app.Start();
Console.WriteLine($"ready {new Uri(app.Urls.First()).Port}");
Console.In.ReadToEnd();

public sealed record Product(int Id, string Name, decimal Price, string[] Tags);

[ApiController]
public sealed class CatalogController : ControllerBase
{
    static readonly string Catalog = JsonSerializer.Serialize(
        Enumerable.Range(0, 300).Select(id => new Product(id, $"item{id}", id / 7m, ["new", $"tag{id % 11}"])));

    [HttpGet("/catalog/{tag}")]
    public async Task<IActionResult> Search(string tag)
    {
        await Task.Yield();
        var products = JsonSerializer.Deserialize<List<Product>>(Catalog);
        return Ok(products.Where(product => product.Tags.Contains(tag)).OrderBy(product => product.Price).Take(5));
    }

    [HttpGet("/ping")]
    public IActionResult Ping() => Ok(1);

    [HttpGet("/fail")]
    public IActionResult Fail()
    {
        var failureCount = 0;
        for (var attempt = 0; attempt < 10; attempt++)
        {
            try { int.Parse("not a number"); }
            catch (FormatException) { failureCount++; }
        }
        return Ok(failureCount);
    }
}
