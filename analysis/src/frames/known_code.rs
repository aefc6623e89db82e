//! The names of runtimes and of widely used libraries. A `&str` is a list of words.

/// .NET and JVM namespaces, which also match the start of an assembly's name.
pub(super) const RUNTIME_NAMESPACES: &str = "System Interop Internal mscorlib netstandard \
    MS.Internal MS.Win32 \
    Microsoft.Win32 Microsoft.CSharp Microsoft.FSharp Microsoft.VisualBasic Microsoft.Interop \
    dynamicClass DomainBoundILStubClass DomainNeutralILStubClass ILStubClass \
    java javax jdk sun com.sun kotlin kotlinx scala groovy clojure";

#[rustfmt::skip]
pub(super) const GENERATED_CODE_MARKERS: &[&str] = &[
    "IL_STUB_", "InvokeStub_", "lambda_method", "<PrivateImplementationDetails>", "<>f__Anonymous",
    "$$Lambda", "$$SpringCGLIB$$", "CGLIB$$", "$Proxy", "$HibernateProxy$",
];

pub(super) const LIBRARY_NAMESPACES: &str = "\
    Microsoft.AspNetCore Microsoft.AspNet Microsoft.Extensions Microsoft.EntityFrameworkCore \
    Microsoft.Data Microsoft.Net Microsoft.Identity Microsoft.IdentityModel Microsoft.Azure \
    Microsoft.Diagnostics Microsoft.ApplicationInsights Microsoft.CodeAnalysis Microsoft.Bcl \
    Microsoft.IO Microsoft.OpenApi Microsoft.Web Microsoft.Owin Microsoft.JSInterop Microsoft.OData \
    Microsoft.SqlServer Microsoft.Graph Microsoft.ML Microsoft.Practices Microsoft.FeatureManagement \
    Amazon AngleSharp AutoMapper Autofac Azure BCrypt Castle ClosedXML Confluent CsvHelper Dapper \
    Datadog DnsClient DotNetty Duende Dynatrace Elastic Elasticsearch FastEndpoints FluentValidation \
    Google GraphQL Grpc Hangfire HotChocolate HtmlAgilityPack Humanizer ICSharpCode IdentityModel \
    Jil K4os LinqToDB MailKit Mapster Markdig MassTransit MediatR MessagePack MimeKit MongoDB MySql \
    MySqlConnector NHibernate NLog NServiceBus Nest NewRelic Newtonsoft Ninject NodaTime Npgsql \
    OpenTelemetry Oracle Org.BouncyCastle Orleans Pipelines.Sockets Polly Pomelo Prometheus ProtoBuf \
    Quartz RabbitMQ Refit RestSharp SQLitePCL Sentry Serilog ServiceStack SimpleInjector SixLabors \
    SkiaSharp StackExchange Swashbuckle YamlDotNet Yarp log4net \
    akka ch.qos com.alibaba com.amazonaws com.azure com.datastax com.esotericsoftware com.fasterxml \
    com.github.benmanes com.google com.hazelcast com.ibm com.lmax com.microsoft com.mongodb com.mysql \
    com.netflix com.newrelic com.oracle com.rabbitmq com.squareup com.zaxxer datadog feign freemarker \
    io.dropwizard io.github.resilience4j io.grpc io.javalin io.jsonwebtoken io.ktor io.lettuce \
    io.micrometer io.micronaut io.netty io.opentelemetry io.prometheus io.quarkus io.r2dbc \
    io.reactivex io.smallrye io.undertow io.vertx jakarta net.bytebuddy okhttp3 okio oracle \
    org.apache org.aspectj org.bouncycastle org.codehaus org.eclipse org.elasticsearch org.glassfish \
    org.h2 org.hibernate org.jboss org.jooq org.json org.mariadb org.mybatis org.postgresql \
    org.quartz org.redisson org.slf4j org.springframework org.sqlite org.thymeleaf org.wildfly \
    org.xnio org.yaml reactor redis.clients retrofit2 software.amazon tools.jackson";

pub(super) const GO_STANDARD_PACKAGES: &str = "archive bufio bytes cmp compress container context \
    crypto database debug embed encoding errors expvar flag fmt hash html image index internal io \
    iter log maps math mime net os path reflect regexp runtime slices sort strconv strings sync \
    syscall testing text time unicode unique vendor weak";

/// For profiles without source paths, which show whether a package is a dependency.
#[rustfmt::skip]
pub(super) const GO_LIBRARIES: &[&str] = &[
    "golang.org/", "google.golang.org/", "go.uber.org/", "go.opentelemetry.io/", "go.mongodb.org/",
    "gopkg.in/", "gorm.io/", "k8s.io/", "github.com/aws/", "github.com/gin-gonic/",
    "github.com/go-chi/", "github.com/gorilla/", "github.com/jackc/", "github.com/labstack/",
    "github.com/prometheus/client_", "github.com/redis/", "github.com/valyala/",
];

/// For profiles whose paths are relative to `sys.path`.
pub(super) const PYTHON_STANDARD_MODULES: &str = "asyncio base64 collections concurrent contextlib \
    copy dataclasses decimal email encodings enum functools gzip hashlib http importlib json logging \
    multiprocessing pickle queue random re runpy selectors socket socketserver sre_compile sre_parse \
    ssl subprocess threading traceback urllib wsgiref";

pub(super) const PYTHON_LIBRARIES: &str = "MySQLdb PIL aiohttp amqp anyio asgiref asyncpg attr \
    bcrypt billiard boto3 botocore bottle bs4 celery certifi charset_normalizer cheroot cherrypy \
    click cryptography daphne dateutil ddtrace django elasticsearch eventlet falcon fastapi flask \
    gevent google greenlet grpc gunicorn h11 h2 httpcore httptools httpx hypercorn idna itsdangerous \
    jinja2 jsonschema jwt kafka kombu lxml markupsafe marshmallow newrelic numpy opentelemetry \
    orjson pandas prometheus_client psycopg psycopg2 pydantic pydantic_core pymongo pymysql pytz \
    redis requests rest_framework sanic scipy sentry_sdk simplejson six sklearn sqlalchemy starlette \
    structlog tenacity tensorflow torch tornado transformers trio twisted typing_extensions urllib3 \
    uvicorn uvloop waitress websockets werkzeug wrapt yaml";

pub(super) const SYSTEM_LIBRARY_DIRECTORIES: &[&str] = &["/lib", "/usr/lib", "/nix/store/"];

/// Lowercase prefixes of file names.
#[rustfmt::skip]
pub(super) const NATIVE_RUNTIMES: &[&str] = &[
    "ld-linux", "ld-musl", "libc.", "libc-", "libc++", "libclr", "libcoreclr", "libdl.", "libgcc",
    "libhostfxr", "libhostpolicy", "libjava.", "libjli.", "libjvm", "libm.", "libm-", "libpthread",
    "libpython", "libstdc++", "libsystem.", "python2", "python3", "clr.dll", "clrjit.dll",
    "coreclr.dll", "kernel32.dll", "kernelbase.dll", "mscor", "ntdll.dll", "ucrtbase.dll",
];

/// Lowercase prefixes of libraries that applications often install beside their own files.
#[rustfmt::skip]
pub(super) const NATIVE_LIBRARIES: &[&str] = &[
    "libboost", "libbrotli", "libbz2", "libcrypto", "libcurl", "libevent", "libgrpc", "libicu",
    "libjemalloc", "liblz", "libpcre", "libpq.", "libprotobuf", "libsqlite", "libssl", "libtcmalloc",
    "libuv.", "libxml2", "libz.", "libzstd",
];

#[rustfmt::skip]
pub(super) const RUNTIME_SYMBOL_PREFIXES: &[&str] = &[
    "__", "_IO_", "_Py", "_Unwind", "_dl_", "_int_", "_start", "Builtins_", "Py", "alloc::", "core::",
    "hashbrown::", "node::", "pthread_", "std::", "v8::", "JVM_", "Interpreter",
];

pub(super) const C_LIBRARY_FUNCTIONS: &str = "accept accept4 calloc clock_gettime clock_nanosleep \
    clone clone3 close connect epoll_wait free malloc memchr memcmp memcpy memmove memset mmap \
    munmap nanosleep poll qsort read realloc recv recvfrom recvmsg select send sendmsg sendto sleep \
    snprintf start_thread strchr strcmp strcpy strlen strstr syscall sysmalloc usleep vfprintf write";

#[rustfmt::skip]
pub(super) const LIBRARY_SYMBOL_PREFIXES: &[&str] = &[
    "EVP_", "SSL_", "ZSTD_", "LZ4_", "absl::", "actix_", "axum::", "boost::", "bytes::", "crossbeam",
    "flate2::", "fmt::", "folly::", "futures_", "google::", "grpc", "h2::", "hyper::", "hyper_",
    "je_", "mi_", "miniz_oxide::", "mio::", "nlohmann::", "parking_lot", "rayon", "regex::", "regex_automata",
    "reqwest::", "ring::", "rustls::", "serde", "sqlite3", "sqlx", "tcmalloc::", "tokio::", "tonic::",
    "tower", "tracing", "uv_",
];
